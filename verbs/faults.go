package verbs

import (
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/provider"
)

// ErrInjected is matched, with errors.Is, by the failures that [Faults] cause.
var ErrInjected = inject.ErrInjected

// Faults are what an opened device is to suffer, for testing the program above it.
// The zero value is none. Only requests that are posted to a send queue for a peer
// are counted: not receives, binds or local invalidates.
type Faults struct {
	// Seed picks the requests that chance strikes. The same seed gives the same faults, if
	// the queue pairs are made in the same order and each is given the same requests.
	Seed uint64

	// Delay holds each request back, and Jitter adds up to so much more. Requests
	// keep their order, and posting does not wait. Each is at most an hour.
	Delay, Jitter time.Duration

	// LossPercent of the UC and UD requests complete with success, and never arrive.
	LossPercent float64

	// RNRPercent of the RC messages that arrive here and need a receive are turned
	// down as if there were none. Each retry takes the same chance.
	RNRPercent float64

	// QPErrorAfter so many requests, each queue pair fails at its next, with EventQPFatal.
	QPErrorAfter uint64

	// PeerDeathAfter so many requests, the peer of each RC or UC queue pair falls silent.
	// On RC the next request fails with StatusRetryExceeded, after Timeout and RetryCount.
	PeerDeathAfter uint64

	// PortDownAfter so many requests of all its queue pairs together, the port goes
	// down at the next, with EventPortError. RC requests then wait for as long as
	// their Timeout and RetryCount allow, and UC and UD messages are lost.
	PortDownAfter uint64

	// PortUpAfter so long, at most an hour, the port comes back for good, with
	// EventPortActive. If this is zero it stays down.
	PortUpAfter time.Duration
}

// ParseFaults reads faults as WEFT_FAULT holds them, such as
//
//	seed=7,delay=2ms,jitter=1ms,loss=1%,rnr=5%,qp-error=1000,peer-death=5000,port-down=1000,port-up=2s
//
// Case and spaces do not matter, and of a word that is repeated the last counts.
// An empty text or "off" means none.
func ParseFaults(text string) (Faults, error) {
	spec, err := inject.Parse(text)
	if err != nil {
		return Faults{}, provider.Errorf(syscall.EINVAL, "%v", err)
	}
	return Faults(spec), nil
}

// String writes what [ParseFaults] reads.
func (f Faults) String() string { return inject.Spec(f).String() }
