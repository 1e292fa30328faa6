package main

import (
	"errors"
	"time"
)

// A copyEnd is the floor for a one-sided transfer within a host: the sender
// copies one buffer of its own to another, and the receiver sleeps.
type copyEnd struct {
	baseEnd
	data *payload
}

func openCopy(s spec) (party, error) {
	if s.Job.Work != rate {
		return nil, errors.New("a memory copy has only a rate; use -work rate")
	}
	e := new(copyEnd)
	return e, e.open(s)
}

func (e *copyEnd) Join(peer string) (traffic, error) {
	out, errOut := e.buffer(e.spec.Job.Size)
	in, errIn := e.buffer(e.spec.Job.Size)
	e.data = newPayload(out, in)
	return e, errors.Join(errOut, errIn, e.Connect(peer))
}

func (e *copyEnd) drive(d time.Duration) (uint64, error) {
	var count uint64
	err := repeatFor(d, func(n int) error {
		for range n {
			copy(e.data.in, e.data.out)
		}
		count += uint64(n)
		return nil
	})
	return count, errors.Join(err, e.tell(count))
}

func (e *copyEnd) serve() (uint64, error) { return e.awaitCount() }

func (e *copyEnd) check() error {
	if !e.spec.Sender {
		return nil
	}
	return e.data.finishRun(len(e.data.in))
}
