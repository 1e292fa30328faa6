package main

import (
	"strings"
	"testing"
)

func TestVerbsTrafficIsCountedAndChecked(t *testing.T) {
	loads := []verbsLoad{
		sendLatency, waitLatency, udLatency, sendLists, sendCalls, sendLarge,
		readLatency, fetchAddLatency, writeLarge, readLarge.onAlloc(),
	}
	for _, over := range []transport{shm, tcp} {
		for _, l := range loads {
			t.Run(string(over)+"/"+l.id, func(t *testing.T) {
				ends := joinPair(t, entry{contender: "verbs", job: l.job(over)}, [2]string{"127.0.0.1", "127.0.0.1"})
				ends.runTwice(t)
				if l.verbs.Op == opFetchAdd {
					return // its check is of the total so far
				}
				if err := ends.check(); err == nil || !strings.Contains(err.Error(), "that arrived") {
					t.Errorf("a run that moved nothing gave %v, want a failed check", err)
				}
			})
		}
	}
}
