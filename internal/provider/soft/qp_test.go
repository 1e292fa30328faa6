package soft

import (
	"errors"
	"sync"
	"syscall"
	"testing"

	"github.com/weft-rdma/weft/internal/provider"
)

func newTestPD(t *testing.T) (provider.PD, provider.QPInit) {
	d := must(Open(Config{}))
	p, c := must(d.NewPD()), must(d.NewCQ(8, nil))
	t.Cleanup(func() { _, _, _ = c.Close(), p.Close(), d.Close() })
	return p, provider.QPInit{Type: provider.RC, SendCQ: c, RecvCQ: c, Cap: provider.QPCap{SendWR: 4}.WithDefaults()}
}

// The race detector is what fails this.
func TestAQueuePairCanJoinAnSRQThatIsBeingResized(t *testing.T) {
	p, init := newTestPD(t)
	init.SRQ = must(p.NewSRQ(provider.SRQAttr{SGE: 3}, nil))
	defer init.SRQ.Close()
	var resizing sync.WaitGroup
	defer resizing.Wait()
	resizing.Go(func() { _ = init.SRQ.Resize(5) })
	q := must(p.NewQP(init, t)).(*qp)
	defer q.Close()
	if q.rq.maxSGE != 3 {
		t.Errorf("its receives take %d buffers", q.rq.maxSGE)
	}
}

func TestARefusedBatchLeavesNoTrace(t *testing.T) {
	p, init := newTestPD(t)
	q := must(p.NewQP(init, t)).(*qp)
	defer q.Close()
	attr := provider.DefaultAttr(2)
	attr.State, attr.Timeout, attr.ORD = provider.StateRTS, 0, 0
	q.attach(&fakeLink{native: true})
	q.enter(attr, 0)

	sends := make([]provider.SendWR, init.Cap.SendWR+1)
	for want, list := range map[error][]provider.SendWR{syscall.EINVAL: {{}, {}, {Op: provider.OpRead}}, syscall.ENOMEM: sends} {
		if err := q.PostBatch(list); !errors.Is(err, want) || q.sq.tail != 0 || q.counters != (provider.Counters{}) {
			t.Errorf("got %v with %d posted and %+v, want %v and nothing", err, q.sq.tail, q.counters, want)
		}
	}
	if err := q.PostBatch(sends[1:]); err != nil || int(q.counters.Sends) != init.Cap.SendWR {
		t.Errorf("a batch that fits got %v, with %d sends", err, q.counters.Sends)
	}
}
