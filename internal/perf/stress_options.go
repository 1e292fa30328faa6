package perf

import (
	"errors"
	"fmt"
	"math"
	"net/netip"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// These limits bound the memory that an active end can make a passive end spend.
const (
	maxTasks         = 256
	maxDepth         = math.MaxUint16 // a header's index has 16 bits
	maxBytesInFlight = 1 << 30        // of datagrams, and again of transfers

	maxTransfersPerTask = 1 << 16 // the completions that a socket can promise
)

// checkOptions judges options, whether they come from flags or from the network.
func checkOptions(o stress.Options) error {
	minSize := uint32(stress.FamilyOf(o.Passive).HeaderLen())
	switch {
	case o.TOS != 0:
		return errors.New("types of service (-Q) are not supported; leave -Q out")
	case o.Async:
		return errors.New("asynchronous sends (--async) are not supported; leave --async out")
	case stress.FamilyOf(o.Active) != stress.FamilyOf(o.Passive):
		return fmt.Errorf("%v and %v are of different families; give -r and -s both as IPv4 or both as IPv6", o.Active, o.Passive)
	case o.Active == o.Passive:
		return fmt.Errorf("both ends would bind the same ports of %v; give this end another address with -r, or use --loopback", o.Active)
	}
	if err := checkLimits([]limit{
		{"request size (-q)", o.RequestSize, minSize, rds.MaxDatagram},
		{"ack size (-a)", o.AckSize, minSize, rds.MaxDatagram},
		{"depth (-d)", o.Depth, 1, maxDepth},
		{"number of tasks (-t)", uint32(o.Tasks), 1, maxTasks},
		{"port (-p)", uint32(o.Port), 1, math.MaxUint16 - uint32(o.Tasks)},
	}); err != nil {
		return err
	}
	if total := uint64(o.Tasks) * bytesInFlightPerTask(o); total > maxBytesInFlight {
		return fmt.Errorf("%d MiB would be in flight, over the limit of %d MiB; lower -t, -d, -q or -a", total>>20, maxBytesInFlight>>20)
	}
	if hasRDMA(o) {
		return checkRDMAOptions(o)
	}
	return nil
}

func hasRDMA(o stress.Options) bool { return o.RDMA.Size != 0 }

func checkRDMAOptions(o stress.Options) error {
	r := o.RDMA
	if err := checkLimits([]limit{
		{"RDMA size (-D)", r.Size, 1, maxBytesInFlight},
		{"number of RDMA buffers (-I)", r.Segments, 1, rds.MaxSegments},
		{"RDMA mode (-M)", uint32(r.Mode), 0, uint32(stress.WritesOnly)},
		{"RDMA alignment (--rdma-alignment)", r.Alignment, 0, pageSize},
		{"number of transfers in flight per task (-t times -d)", uint32(o.Tasks) * o.Depth, 1, maxTransfersPerTask},
	}); err != nil {
		return err
	}
	buffers := uint64(o.Tasks) * uint64(o.Tasks) * uint64(o.Depth)
	switch {
	case r.CacheMRs && r.UseOnce:
		return errors.New("--rdma-cache-mrs keeps the cookies that --rdma-use-once releases; give one of them")
	case r.CacheMRs && !r.GetMR:
		return errors.New("--rdma-cache-mrs sends cookies that are already registered, so it needs --rdma-use-get-mr 1")
	case bufferStride(r) > maxBytesInFlight/buffers:
		return fmt.Errorf("%d transfers of %d bytes would be in flight, which in whole pages is over the limit of %d MiB; lower -t, -d, -D or -I",
			buffers, r.Bytes(), maxBytesInFlight>>20)
	}
	return nil
}

type limit struct {
	name            string
	value, min, max uint32
}

func checkLimits(limits []limit) error {
	for _, l := range limits {
		if l.value < l.min || l.value > l.max {
			return fmt.Errorf("the %s is %d; choose from %d to %d", l.name, l.value, l.min, l.max)
		}
	}
	return nil
}

func bytesInFlightPerTask(o stress.Options) uint64 {
	return uint64(o.Tasks) * uint64(o.Depth) * (uint64(o.RequestSize) + uint64(o.AckSize))
}

// socketConfig leaves room for all that can be in flight, so that the run measures the transport and not its buffers.
func socketConfig(o stress.Options, cfg StressConfig) rds.Config {
	const smallest, largest = 4 << 20, 1 << 30 // package rds's default and its limit
	roomFor := func(bytes uint64) int { return int(min(max(2*bytes, smallest), largest)) }
	socket := cfg.Socket
	socket.ReceiveBuffer = roomFor(bytesInFlightPerTask(o))
	// A flow carries the data of our Writes and of the peer's Reads.
	socket.SendBuffer = roomFor(bytesInFlightPerTask(o) + 2*uint64(o.Depth)*o.RDMA.Bytes())
	socket.Timeout = cfg.Timeout
	return socket
}

func taskAddr(host netip.Addr, o stress.Options, task int) netip.AddrPort {
	return netip.AddrPortFrom(host, o.Port+1+uint16(task))
}
