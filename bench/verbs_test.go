package main

import (
	"errors"
	"strings"
	"testing"
	"time"
)

// atBothEnds calls step for the sender, 0, and the receiver, 1, at once.
func atBothEnds(step func(i int) error) error {
	receiver := make(chan error, 1)
	go func() { receiver <- step(1) }()
	return errors.Join(step(0), <-receiver)
}

// joinPair connects the two ends of a verbs job in this process.
func joinPair(t *testing.T, j job) (traffics [2]traffic) {
	t.Helper()
	t.Setenv("WEFT_SHM", map[transport]string{tcp: "off"}[j.Transport])
	var ends [2]party
	for i := range ends {
		var err error
		if ends[i], err = openVerbs(spec{Job: j, Hosts: []string{"127.0.0.1"}, Sender: i == 0}); err != nil {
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

func TestVerbsTrafficIsCountedAndChecked(t *testing.T) {
	loads := []verbsLoad{
		sendLatency, waitLatency, udLatency, sendLists, sendCalls, sendLarge,
		readLatency, fetchAddLatency, writeLarge, readLarge.onAlloc(),
	}
	for _, over := range []transport{shm, tcp} {
		for _, l := range loads {
			t.Run(string(over)+"/"+l.id, func(t *testing.T) {
				ends := joinPair(t, l.job(over))
				check := func(i int) error { return ends[i].check() }
				for range 2 {
					var counts [2]uint64
					err := atBothEnds(func(i int) (err error) {
						if i == 0 {
							counts[i], err = ends[i].drive(time.Millisecond)
						} else {
							counts[i], err = ends[i].serve()
						}
						return err
					})
					if err != nil || counts[0] == 0 || counts[0] != counts[1] {
						t.Fatalf("the ends counted %v messages: %v", counts, err)
					}
					if err := atBothEnds(check); err != nil {
						t.Fatal(err)
					}
				}
				if l.verbs.Op == opFetchAdd {
					return // its check is of the total so far
				}
				if err := atBothEnds(check); err == nil || !strings.Contains(err.Error(), "that arrived") {
					t.Errorf("a run that moved nothing gave %v, want a failed check", err)
				}
			})
		}
	}
}
