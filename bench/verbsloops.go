package main

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"
)

// A verbsRun is what each kind of verbs traffic works with.
type verbsRun struct {
	end  *verbsEnd
	q    *queues
	data *payload
}

func (r verbsRun) job() job { return r.end.spec.Job }

func (r verbsRun) traffic() traffic {
	switch j := r.job(); {
	case j.isPingPong():
		return newPingPong(r)
	case j.Verbs.op() == opSend:
		return sendStream{r}
	}
	return &oneSided{verbsRun: r}
}

// post keeps the send queue full for about d, and returns the number of requests.
func (r verbsRun) post(d time.Duration) (count uint64, err error) {
	perCall := 1
	if r.job().Work == batch {
		perCall = len(r.q.sends)
	}
	err = repeatFor(d, func(n int) error {
		count += uint64(n * len(r.q.sends))
		return r.q.postLists(n, perCall)
	})
	return count, err
}

// finish checks the first arrived bytes of this end's destination, once neither end uses the buffers.
func (r verbsRun) finish(arrived int) error {
	if err := r.end.meet(); err != nil {
		return err
	}
	return r.data.finishRun(arrived)
}

// finishOneWay is finish for data that goes to one end only.
func (r verbsRun) finishOneWay(toSender bool) error {
	if r.end.spec.Sender != toSender {
		return r.finish(0)
	}
	return r.finish(len(r.data.in))
}

// A sendStream counts a message once the receiver has taken its completion. The
// clock stops at the receiver's answer to an end mark.
type sendStream struct{ verbsRun }

func (s sendStream) drive(d time.Duration) (uint64, error) {
	count, err := s.post(d)
	if err != nil {
		return 0, err
	}
	if err := s.q.postEndMark(); err != nil {
		return 0, err
	}
	_, err = s.q.receiveToEndMark()
	return count, err
}

func (s sendStream) serve() (uint64, error) {
	count, err := s.q.receiveToEndMark()
	if err != nil {
		return 0, err
	}
	return count, s.q.postEndMark()
}

func (s sendStream) check() error { return s.finishOneWay(false) }

// A oneSided is Writes, Reads or atomics toward a target that is blocked outside
// the library. The clock stops at the last completion.
type oneSided struct {
	verbsRun
	total uint64 // requests in all runs
}

func (o *oneSided) drive(d time.Duration) (uint64, error) {
	count, err := o.post(d)
	if err != nil {
		return 0, err
	}
	if err := o.q.awaitRoom(o.q.depth); err != nil {
		return 0, err
	}
	o.total += count
	return count, o.end.tell(count)
}

func (o *oneSided) serve() (uint64, error) {
	count, err := o.end.awaitCount()
	o.total += count
	return count, err
}

func (o *oneSided) check() error {
	if op := o.job().Verbs.Op; op != opFetchAdd {
		return o.finishOneWay(op == opRead)
	}
	want := o.total
	if o.end.spec.Sender {
		want-- // it has the value from before the last addition
	}
	if got := binary.NativeEndian.Uint64(o.data.in); got != want {
		return fmt.Errorf("after %d fetch-adds the word is %d, want %d", o.total, got, want)
	}
	return nil
}

// A pingPong returns each message to its sender. A message's last word is one more
// than the one before's; to end a run, it differs from that in lastBit instead.
// So a word that has only partly arrived is never taken for either.
type pingPong struct {
	verbsRun
	outWord, inWord []byte
	watched         *atomic.Uint64 // inWord, if Writes bring it and so nothing completes
	word            uint64         // of the latest message
}

func newPingPong(r verbsRun) *pingPong {
	last := len(r.data.in) - wordLen
	p := &pingPong{verbsRun: r, outWord: r.data.out[last:], inWord: r.data.in[last:]}
	if r.job().Verbs.Op == opWrite {
		p.watched = (*atomic.Uint64)(unsafe.Pointer(&p.inWord[0]))
	}
	return p
}

func (p *pingPong) send(word uint64) error {
	p.word = word
	binary.NativeEndian.PutUint64(p.outWord, word)
	return p.q.postOne()
}

// await returns the next message's word, which must be a or b.
func (p *pingPong) await(a, b uint64) (uint64, error) {
	if watched := p.watched; watched != nil {
		for {
			if word := watched.Load(); word == a || word == b {
				return word, nil
			}
		}
	}
	for p.q.received == 0 {
		if err := p.q.reap(); err != nil {
			return 0, err
		}
	}
	p.q.received--
	word := binary.NativeEndian.Uint64(p.inWord)
	if word != a && word != b {
		return 0, fmt.Errorf("received a message numbered %#x, want %#x", word, a)
	}
	return word, nil
}

func (p *pingPong) roundTrip(word uint64) error {
	if err := p.send(word); err != nil {
		return err
	}
	_, err := p.await(word, word)
	return err
}

func (p *pingPong) drive(d time.Duration) (uint64, error) {
	first := p.word
	err := repeatFor(d, func(n int) error {
		for range n {
			if err := p.roundTrip(p.word + 1); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	trips := p.word - first + 1
	return 2 * trips, p.roundTrip(p.word ^ lastBit)
}

func (p *pingPong) serve() (uint64, error) {
	for trips := uint64(1); ; trips++ {
		last := p.word ^ lastBit
		word, err := p.await(p.word+1, last)
		if err != nil {
			return 0, err
		}
		if err := p.send(word); err != nil || word == last {
			return 2 * trips, err
		}
	}
}

func (p *pingPong) check() error { return p.finish(len(p.data.in) - wordLen) }
