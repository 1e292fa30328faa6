package soft

import (
	"cmp"
	"fmt"
	"math/bits"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
)

// transition returns the attributes that a change of state requires and allows
// (as in Linux's qp_state_table, less alternate paths), and whether it exists.
func transition(t provider.QPType, from, to provider.State) (required, optional provider.AttrMask, ok bool) {
	const (
		reset, init, rtr, rts = provider.StateReset, provider.StateInit, provider.StateRTR, provider.StateRTS
		sqd, sqe              = provider.StateSQD, provider.StateSQE
	)
	rights := provider.AttrAccess
	if t == provider.UD {
		rights = provider.AttrQKey
	}
	running, drained := rights, rights|provider.AttrPKeyIndex
	if t == provider.RC {
		running |= provider.AttrMinRNRTimer
		drained |= provider.AttrMinRNRTimer | provider.AttrPort | provider.AttrIRD | provider.AttrORD |
			provider.AttrTimeout | provider.AttrRetryCount | provider.AttrRNRRetry
	}
	switch {
	case to == reset, to == provider.StateError && from != reset:
		return 0, 0, true
	case from == reset && to == init:
		return provider.Required(t, to), 0, true
	case from == init && to == init:
		return 0, provider.Required(t, to), true
	case from == init && to == rtr:
		return provider.Required(t, to), rights | provider.AttrPKeyIndex, true
	case from == rtr && to == rts:
		return provider.Required(t, to), running, true
	case to == rts && (from == rts || from == sqd || from == sqe):
		return 0, running, true
	case from == rts && to == sqd:
		return 0, provider.AttrNotifyDrained, true
	case from == sqd && to == sqd:
		return 0, drained, true
	}
	return 0, 0, false
}

func (q *qp) Modify(attr provider.QPAttr, mask provider.AttrMask) error {
	q.mu.Lock()
	defer q.unlockAndSettle()
	if q.destroyed {
		return errClosed("queue pair")
	}
	from, next := q.attr.State, merge(q.attr, attr, mask)
	required, optional, ok := transition(q.typ, from, next.State)
	step := fmt.Sprintf("%v %v going from %v to %v", q.typ, q, from, next.State)
	if !ok {
		return invalid("%s: there is no such transition", step)
	}
	if missing := required &^ mask; missing != 0 {
		return invalid("%s also needs the attributes %v", step, missing)
	}
	if excess := mask &^ (required | optional | provider.AttrState); excess != 0 {
		return invalid("%s does not take the attributes %v", step, excess)
	}
	if err := checkAttr(&next, mask); err != nil {
		return err
	}
	if q.conn != nil { // the connection manager has agreed on it with the peer
		next.SendPSN, mask = q.attr.SendPSN, mask&^provider.AttrSendPSN
	}
	if mask&provider.AttrDest != 0 {
		if err := q.connectByHand(&next); err != nil {
			return err
		}
	}
	q.enter(next, mask)
	return nil
}

// enter takes on attributes that have been checked.
func (q *qp) enter(next provider.QPAttr, mask provider.AttrMask) {
	switch next.State {
	case provider.StateReset:
		q.reset("its queue pair was reset")
		return
	case provider.StateError:
		q.fail(failure{cause: provider.Errorf(provider.ErrDisconnected, "the program moved it to the error state"), asked: true})
		return
	case provider.StateSQD:
		if q.attr.State == provider.StateRTS {
			q.notifyDrained = mask&provider.AttrNotifyDrained != 0
		}
	default:
		q.notifyDrained = false
	}
	q.attr = next
	if mask&provider.AttrRecvPSN != 0 {
		q.expected, q.ackSent = next.RecvPSN, next.RecvPSN
		q.discarding = true // the rest of a message whose start came too early
	}
	if mask&provider.AttrSendPSN != 0 {
		// What is left in a shared link of an earlier connection, which may have had the same PSN, must not pass for this one's.
		q.nextSeq = uint32(q.connections)<<24 | next.SendPSN
		q.ackedSeq, q.askedSeq = q.nextSeq, q.nextSeq
		q.connections++
	}
	q.updateGate(true)
	q.pump(nil)
}

func merge(a, b provider.QPAttr, mask provider.AttrMask) provider.QPAttr {
	choose(&a.State, b.State, mask&provider.AttrState)
	choose(&a.Port, b.Port, mask&provider.AttrPort)
	choose(&a.PKeyIndex, b.PKeyIndex, mask&provider.AttrPKeyIndex)
	choose(&a.Access, b.Access&provider.RemoteAccess, mask&provider.AttrAccess)
	choose(&a.QKey, b.QKey, mask&provider.AttrQKey)
	choose(&a.Dest, b.Dest, mask&provider.AttrDest)
	choose(&a.DestQPN, b.DestQPN, mask&provider.AttrDestQPN)
	choose(&a.MTU, b.MTU, mask&provider.AttrMTU)
	choose(&a.RecvPSN, b.RecvPSN&mask24, mask&provider.AttrRecvPSN)
	choose(&a.SendPSN, b.SendPSN&mask24, mask&provider.AttrSendPSN)
	choose(&a.IRD, b.IRD, mask&provider.AttrIRD)
	choose(&a.ORD, b.ORD, mask&provider.AttrORD)
	choose(&a.MinRNRTimer, b.MinRNRTimer, mask&provider.AttrMinRNRTimer)
	choose(&a.RNRRetry, b.RNRRetry, mask&provider.AttrRNRRetry)
	choose(&a.Timeout, b.Timeout, mask&provider.AttrTimeout)
	choose(&a.RetryCount, b.RetryCount, mask&provider.AttrRetryCount)
	return a
}

func choose[T any](field *T, value T, selected provider.AttrMask) {
	if selected != 0 {
		*field = value
	}
}

func checkAttr(a *provider.QPAttr, mask provider.AttrMask) error {
	if mask&provider.AttrPort != 0 && a.Port != 1 {
		return checkPort(a.Port)
	}
	if mask&provider.AttrMTU != 0 && (a.MTU < 256 || a.MTU > mtu || bits.OnesCount(uint(a.MTU)) != 1) {
		return invalid("the MTU is %d; it must be 256, 512, 1024, 2048 or 4096", a.MTU)
	}
	return cmp.Or(
		inRange("PKeyIndex", a.PKeyIndex, 0, 0), inRange("DestQPN", int(a.DestQPN), 0, mask24),
		inRange("IRD", a.IRD, 0, maxReads), inRange("ORD", a.ORD, 0, maxReads),
		inRange("MinRNRTimer", int(a.MinRNRTimer), 0, 31), inRange("RNRRetry", int(a.RNRRetry), 0, 7),
		inRange("Timeout", int(a.Timeout), 0, 31), inRange("RetryCount", int(a.RetryCount), 0, 7),
	)
}

// connectByHand finds the way to the peer that attr names. It does not wait for the peer.
func (q *qp) connectByHand(attr *provider.QPAttr) error {
	if err := q.device.checkSource(attr.Dest); err != nil {
		return err
	}
	if attr.DestQPN == provider.ManagedQPN {
		q.awaitManager()
		return nil
	}
	ip, err := q.device.resolve(attr.Dest)
	switch {
	case err != nil:
		return err
	case ip.IsValid():
		q.awaitLink(ip, attr.DestQPN)
	default:
		q.attachChannel(attr.DestQPN)
	}
	return nil
}

func (q *qp) attachChannel(destQPN uint32) {
	slot, _ := shm.Split(destQPN)
	channel, err := q.device.hub.Attach(slot, q)
	if err != nil {
		q.peer, q.traits = "this host", link.Traits{Name: "shm", Native: true}
		q.lost = &link.Break{Status: provider.StatusRetryExceeded, Cause: err.Error()}
		return
	}
	q.attach(channel)
}

// reset forgets the peer and every request, with no completions.
func (q *qp) reset(why string) {
	if q.conn != nil {
		q.detach(link.Packet{Op: link.Disconnect, Seq: q.attr.SendPSN})
		q.conn.end(provider.Errorf(provider.ErrDisconnected, "%s", why))
	}
	q.detach()
	q.sq.head, q.sq.freed = q.sq.tail, q.sq.tail
	q.sq.forgetProgress()
	q.rq.head = q.rq.tail
	q.requester = requester{sq: q.sq, retrier: retrier{timer: q.timer}}
	q.responder = responder{rq: q.rq, listedAsStarved: q.listedAsStarved}
	q.attr, q.path, q.err = provider.QPAttr{}, path{}, nil
	if q.faults != nil {
		q.faults.reset()
	}
}

// checkDrained raises the event that a move to SQD asked for, once it is due.
func (q *qp) checkDrained() {
	if q.notifyDrained && q.sq.head == q.sq.started {
		q.notifyDrained = false
		q.device.events.raise(provider.EventSQDrained, q.owner, nil)
	}
}
