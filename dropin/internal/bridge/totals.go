package bridge

import (
	"sync"

	"github.com/weft-rdma/weft/verbs"
)

// Counters are the traffic of a process.
type Counters struct {
	Verbs verbs.Counters

	DatagramsSent, DatagramsReceived         uint64 // on AF_RDS sockets
	DatagramBytesSent, DatagramBytesReceived uint64
}

// Add adds other to c.
func (c *Counters) Add(other Counters) {
	c.Verbs.Add(&other.Verbs)
	c.DatagramsSent += other.DatagramsSent
	c.DatagramsReceived += other.DatagramsReceived
	c.DatagramBytesSent += other.DatagramBytesSent
	c.DatagramBytesReceived += other.DatagramBytesReceived
}

var totals = struct {
	mu      sync.Mutex
	sources map[*func() Counters]struct{}
	retired Counters
}{sources: map[*func() Counters]struct{}{}}

// Count adds a device or a socket to the totals. Retiring it reads it for the last time.
func Count(source func() Counters) (retire func()) {
	totals.mu.Lock()
	defer totals.mu.Unlock()
	totals.sources[&source] = struct{}{}
	return sync.OnceFunc(func() {
		totals.mu.Lock()
		defer totals.mu.Unlock()
		totals.retired.Add(source())
		delete(totals.sources, &source)
	})
}

// Totals returns all the traffic so far.
func Totals() Counters {
	totals.mu.Lock()
	defer totals.mu.Unlock()
	sum := totals.retired
	for source := range totals.sources {
		sum.Add((*source)())
	}
	return sum
}
