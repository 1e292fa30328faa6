package main

import (
	"errors"
	"testing"
	"time"
)

// atBothEnds calls step for the sender, 0, and the receiver, 1, at once.
func atBothEnds(step func(i int) error) error {
	receiver := make(chan error, 1)
	go func() { receiver <- step(1) }()
	return errors.Join(step(0), <-receiver)
}

// bothEnds is the traffic of a sender and its receiver, in this process.
type bothEnds [2]traffic

// joinPair connects the two ends of a job, on the sender's and the receiver's host.
func joinPair(t *testing.T, e entry, hosts [2]string) (traffics bothEnds) {
	t.Helper()
	t.Setenv("WEFT_SHM", map[transport]string{tcp: "off"}[e.job.Transport])
	var ends [2]party
	for i := range ends {
		var err error
		if ends[i], err = parties[e.contender](spec{Job: e.job, Hosts: hosts[i:][:1], Sender: i == 0}); err != nil {
			t.Fatal(err)
		}
	}
	err := atBothEnds(func(i int) (err error) {
		traffics[i], err = ends[i].Join(ends[i^1].Addr())
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(ends[0].Close(), ends[1].Close()); err != nil {
			t.Error(err)
		}
	})
	return traffics
}

func (b bothEnds) check() error { return atBothEnds(func(i int) error { return b[i].check() }) }

// runTwice stands for the warm-up and the measured run. The ends must agree on each one's count.
func (b bothEnds) runTwice(t *testing.T) {
	t.Helper()
	for range 2 {
		var counts [2]uint64
		err := atBothEnds(func(i int) (err error) {
			if i == 0 {
				counts[i], err = b[i].drive(time.Millisecond)
			} else {
				counts[i], err = b[i].serve()
			}
			return err
		})
		if err != nil || counts[0] == 0 || counts[0] != counts[1] {
			t.Fatalf("the ends counted %v messages: %v", counts, err)
		}
		if err := b.check(); err != nil {
			t.Fatal(err)
		}
	}
}
