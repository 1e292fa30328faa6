package bridge

import (
	"fmt"
	"sync"
	"time"
)

// A wait for acknowledgements that lasts this long is probably for ever.
const suspiciousWait = time.Second

// Receipts counts an object's events that the program has taken and not acknowledged.
// The zero value has none.
type Receipts struct {
	mu      sync.Mutex
	owed    int
	settled chan struct{} // closed when nothing is owed, if somebody waits
}

// Expect counts an event.
func (r *Receipts) Expect() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.owed++
}

// Acknowledge takes back so many, or all if that is fewer.
func (r *Receipts) Acknowledge(count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.owed = max(r.owed-count, 0); r.owed == 0 && r.settled != nil {
		close(r.settled)
		r.settled = nil
	}
}

// Await returns when nothing is owed. Another thread may be working on an event, so like
// rdma-core it has no time limit, but it says what the call is waiting for.
func (r *Receipts) Await(call, acknowledger string) {
	r.mu.Lock()
	owed := r.owed
	if owed > 0 && r.settled == nil {
		r.settled = make(chan struct{})
	}
	settled := r.settled
	r.mu.Unlock()
	if owed == 0 {
		return
	}
	complaint := time.AfterFunc(suspiciousWait, func() {
		Report(call, fmt.Errorf("waiting for %s, which is owed for %d event(s)", acknowledger, owed))
	})
	defer complaint.Stop()
	<-settled
}
