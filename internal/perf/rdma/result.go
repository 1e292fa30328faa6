package rdma

import (
	"time"

	"github.com/weft-rdma/weft/internal/perf"
)

// A Result is the measurement of one message size.
type Result struct {
	Size       int     `json:"bytes"`
	Iterations uint64  `json:"iterations"` // that the client posted, on all queue pairs
	Messages   uint64  `json:"messages"`   // those, and the server's if it streams too
	Lost       uint64  `json:"lost"`       // of Messages; in a ping-pong, either the ping or its answer
	Seconds    float64 `json:"seconds"`

	// Partial marks what an interrupted client had measured. The server does not get it.
	Partial bool `json:"partial,omitempty"`

	// Rate is the messages delivered, or the round trips made, in a second. It is the sum of both directions.
	Rate     float64 `json:"messages_per_second"`
	PeakRate float64 `json:"peak_messages_per_second"`

	Latency *Latency `json:"latency_us,omitempty"`

	// These are each end's own.
	Link       string          `json:"link,omitempty"`
	CPUPercent *float64        `json:"cpu_percent,omitempty"`
	Times      *perf.Histogram `json:"-"` // a latency test's client has it
}

// A Latency is in microseconds: half a round trip for Send and Write, and a whole one for Read and atomics.
type Latency struct {
	Min    float64 `json:"min"`
	Mean   float64 `json:"mean"`
	StdDev float64 `json:"stdev"`
	P50    float64 `json:"p50"`
	P99    float64 `json:"p99"`
	P999   float64 `json:"p99_9"`
	Max    float64 `json:"max"`
}

func latencyOf(h *perf.Histogram) *Latency {
	us := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	return &Latency{
		Min: us(h.Min()), Mean: us(h.Mean()), StdDev: us(h.StdDev()), Max: us(h.Max()),
		P50: us(h.Quantile(0.5)), P99: us(h.Quantile(0.99)), P999: us(h.Quantile(0.999)),
	}
}

func perSecond(count uint64, elapsed time.Duration) float64 {
	return float64(count) / max(elapsed, 1).Seconds()
}

// A flow is the traffic that one end initiated, summed over passes.
type flow struct {
	sent, delivered uint64
	elapsed         time.Duration
	peak            float64
}

// add takes in a pass. If the receiver counts, the sender's completions say nothing of delivery.
func (f *flow) add(sender, receiver tally, receiverCounts bool) {
	f.sent += sender.Sent
	if receiverCounts {
		f.delivered += min(receiver.Received, sender.Sent)
		f.elapsed += max(sender.Elapsed, receiver.Receiving)
		return
	}
	f.delivered += sender.Sent - min(sender.Unanswered, sender.Sent)
	f.elapsed += sender.Elapsed
	f.peak = max(f.peak, sender.Peak)
}

func resultOf(size int, out, back flow) Result {
	r := Result{Size: size, Iterations: out.sent, Seconds: max(out.elapsed, back.elapsed).Seconds()}
	for _, f := range []flow{out, back} {
		rate := perSecond(f.delivered, f.elapsed)
		r.Messages += f.sent
		r.Lost += f.sent - f.delivered
		r.Rate += rate
		r.PeakRate += max(rate, f.peak)
	}
	return r
}
