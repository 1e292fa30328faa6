package soft

import "github.com/weft-rdma/weft/internal/provider"

func (q *qp) PostBatch(list []provider.SendWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	err, posted := q.rehearse(list), 0
	if err != nil || len(list) == 0 {
		return err
	}
	if q.clearRoad() { // as in PostSend, which a shared function would slow
		switch list[0].Op {
		case provider.OpSend:
			posted = q.postSends(list)
		case provider.OpWrite, provider.OpRead:
			if q.nextSeq != q.ackedSeq {
				q.collectAcks()
			}
			posted = q.postCopies(list)
		}
	}
	if posted < len(list) {
		_, err = q.postFrom(posted, list)
	}
	return err
}

func (q *qp) CheckBatch(list []provider.SendWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.rehearse(list)
}

// rehearse finds any refusal that the list would meet, by staging each request in the first free place.
func (q *qp) rehearse(list []provider.SendWR) (err error) {
	if q.attr.State < provider.StateRTS {
		return q.wrongState("a send", provider.StateRTS)
	}
	if int(q.reclaim()) < len(list) {
		return errSendQueueFull
	}
	for i := 0; i < len(list) && err == nil; i++ {
		if list[i].Op != provider.OpBind {
			err = q.stage(&list[i])
		}
	}
	return err
}
