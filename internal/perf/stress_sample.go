package perf

import "time"

// A StressSample is what one end did during some stretch of a run.
type StressSample struct {
	Elapsed                        time.Duration
	RequestsSent, RequestsReceived uint64
	Bytes                          uint64    // of requests and acks, in both directions
	RDMAIn, RDMAOut                uint64    // bytes that transfers moved into and out of this end's memory, whichever end made them
	RTT                            Histogram // from sending a request to reading its ack
	CPUPercent                     float64   // of the whole machine, if measured

	sendTime   time.Duration
	sendsTimed uint64
}

// MeanSend returns the average time spent in the call that sends a request.
func (s *StressSample) MeanSend() time.Duration { return mean(s.sendTime, s.sendsTimed) }

// PerSecond turns one of the sample's counts into a rate.
func (s *StressSample) PerSecond(count uint64) float64 {
	if s.Elapsed <= 0 {
		return 0
	}
	return float64(count) / s.Elapsed.Seconds()
}

func (s *StressSample) add(other *StressSample) {
	if s.Elapsed += other.Elapsed; s.Elapsed > 0 {
		s.CPUPercent += (other.CPUPercent - s.CPUPercent) * float64(other.Elapsed) / float64(s.Elapsed)
	}
	s.RequestsSent += other.RequestsSent
	s.RequestsReceived += other.RequestsReceived
	s.Bytes += other.Bytes
	s.RDMAIn += other.RDMAIn
	s.RDMAOut += other.RDMAOut
	s.RTT.Merge(&other.RTT)
	s.sendTime += other.sendTime
	s.sendsTimed += other.sendsTimed
}

// A StressResult sums up a run.
type StressResult struct {
	Measured StressSample // without the warm-up and the final draining
	Checked  uint64       // datagrams received and found right, from first to last
	RDMA     RDMATotals
}

// RDMATotals count from the first transfer of a run to its last.
type RDMATotals struct {
	In, Out  uint64 // transfers into this end's memory, which Verify checks, and out of it
	Cookies  uint64 // issued by this end
	Reissued uint64 // of those, the ones that the key-o-meter had seen before
}

func (t *RDMATotals) add(other RDMATotals) {
	t.In += other.In
	t.Out += other.Out
	t.Cookies += other.Cookies
	t.Reissued += other.Reissued
}
