// Package rdma is the one engine behind ib_send_lat, ib_write_bw and their six siblings.
//
// A server calls [Listen] and [Listener.Accept], and a client [Dial]. Each gets a
// [Session] to run and close. The client's [Options] govern both ends. It dictates
// the run over a TCP control connection, as a series of passes, and both ends
// get a [Result] for each message size. Nothing here prints.
package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft-rdma/weft/verbs"
)

// A Verb is the operation that a tool measures.
type Verb string

// The verbs.
const (
	Send   Verb = "send"
	Write  Verb = "write"
	Read   Verb = "read"
	Atomic Verb = "atomic"
)

// Fetches reports whether the data travels toward the end that posts the request.
func (v Verb) Fetches() bool { return v == Read || v == Atomic }

// A Tool is one of the eight programs.
type Tool struct {
	Verb    Verb `json:"verb"`
	Latency bool `json:"latency"` // or else bandwidth
}

// Tools returns all eight.
func Tools() (tools []Tool) {
	for _, verb := range []Verb{Send, Write, Read, Atomic} {
		tools = append(tools, Tool{verb, true}, Tool{verb, false})
	}
	return tools
}

func (t Tool) String() string {
	if t.Latency {
		return "ib_" + string(t.Verb) + "_lat"
	}
	return "ib_" + string(t.Verb) + "_bw"
}

// Connections returns the values of [Options.Connection] that the tool takes.
func (t Tool) Connections() []string {
	return map[Verb][]string{Send: {"RC", "UC", "UD"}, Write: {"RC", "UC"}, Read: {"RC"}, Atomic: {"RC"}}[t.Verb]
}

// The values of [Options.AtomicType] and [Options.Memory].
const (
	FetchAdd    = "FETCH_AND_ADD"
	CompareSwap = "CMP_AND_SWAP"

	AllocMemory = "alloc"
	HeapMemory  = "heap"
)

// AutoInline is the [Options.Inline] that picks a limit that suits the device.
const AutoInline = -1

// The limits on options. The device has its own as well.
const (
	maxBytes      = 1 << 30 // of one message for each queue pair
	maxQueuePairs = 1 << 14
	maxDepth      = 1 << 14
	maxRequests   = 1 << 20 // in all the queues together
	maxIterations = 1 << 40
	maxDuration   = 30 * 24 * time.Hour
	maxQPTimeout  = 31
)

const (
	atomicSize    = 8
	sweepEnd      = 8 << 20
	largestMTU    = 4096
	defaultInline = 220
)

// Options are what the two ends agree on. The client's device decides the value
// of Size, MTU, SignalEvery and Reads if they are 0.
type Options struct {
	Tool
	Connection    string        `json:"connection"`
	Size          uint32        `json:"size"`
	AllSizes      bool          `json:"all_sizes"`   // overrides Size
	Iterations    uint64        `json:"iterations"`  // on each queue pair, for each size
	Duration      time.Duration `json:"duration_ns"` // overrides Iterations
	QueuePairs    int           `json:"qps"`
	Bidirectional bool          `json:"bidirectional"`
	TxDepth       int           `json:"tx_depth"`
	RxDepth       int           `json:"rx_depth"`
	PostList      int           `json:"post_list"`
	SignalEvery   int           `json:"cq_moderation"`
	Inline        int           `json:"inline"`
	Reads         int           `json:"outstanding_reads"`
	MTU           int           `json:"mtu"`
	QPTimeout     int           `json:"qp_timeout"`
	AtomicType    string        `json:"atomic_type"`
	Memory        string        `json:"memory"`
	Events        bool          `json:"events"`
	UseCM         bool          `json:"rdma_cm"`
	UseSRQ        bool          `json:"srq"`
	Verify        bool          `json:"verify"`
}

// Defaults returns the options of a tool that is given no flag.
func (t Tool) Defaults() Options {
	o := Options{
		Tool: t, Connection: "RC", Iterations: 1000, QueuePairs: 1, TxDepth: 128, RxDepth: 512, PostList: 1,
		Inline: AutoInline, QPTimeout: 18, AtomicType: FetchAdd, Memory: AllocMemory,
	}
	if t == (Tool{Verb: Write}) {
		o.Iterations = 5000
	}
	return o
}

// Check reports the first option that is out of bounds, or does not suit the tool.
func (o *Options) Check() error {
	if !slices.Contains(Tools(), o.Tool) {
		return fmt.Errorf("there is no tool %.40q", o.Tool)
	}
	return cmp.Or(
		oneOf("-c", o.Connection, o.Connections()...),
		oneOf("-A", o.AtomicType, FetchAdd, CompareSwap),
		oneOf("--memory", o.Memory, AllocMemory, HeapMemory),
		oneOf("-m", cmp.Or(o.MTU, largestMTU), 256, 512, 1024, 2048, largestMTU),
		within("-s", cmp.Or(o.Size, 1), 1, maxBytes),
		within("-n", o.Iterations, 1, maxIterations),
		within("-D", cmp.Or(o.Duration, 1), 1, maxDuration),
		within("-q", o.QueuePairs, 1, maxQueuePairs),
		within("-t", o.TxDepth, 1, maxDepth),
		within("-r", o.RxDepth, 1, maxDepth),
		within("-l", o.PostList, 1, maxDepth),
		within("-Q", cmp.Or(o.SignalEvery, 1), 1, maxDepth),
		within("-o", cmp.Or(o.Reads, 1), 1, maxDepth),
		within("-I", o.Inline, AutoInline, maxBytes),
		within("-u", o.QPTimeout, 0, maxQPTimeout),
		within("-q times the largest size", int64(o.QueuePairs)*int64(o.largest()), 0, maxBytes),
		within("-q times the depth of the queues (-t and -r)", o.requests(), 1, maxRequests),
		o.checkCombination(),
	)
}

func (o *Options) checkCombination() error {
	switch mtu := cmp.Or(o.MTU, largestMTU); {
	case o.Latency && (o.Bidirectional || o.QueuePairs > 1 || o.PostList > 1):
		return errors.New("a latency test has one message in flight; -b, -q and -l are for the _bw tools")
	case o.Verb == Atomic && (o.AllSizes || cmp.Or(o.Size, atomicSize) != atomicSize):
		return errors.New("an atomic has 8 bytes; leave out -a and -s")
	case o.Verb == Write && o.Latency && o.Events:
		return errors.New("ib_write_lat watches memory, so it has no event to sleep on; leave out -e")
	case o.UseSRQ && o.Verb != Send:
		return errors.New("only the ib_send tools post receives; leave out --use-srq")
	case o.Connection == "UD" && o.largest() > mtu:
		return fmt.Errorf("-s is %d, but a UD message has at most the MTU, %d bytes", o.Size, mtu)
	}
	return nil
}

func oneOf[T comparable](flag string, value T, allowed ...T) error {
	if !slices.Contains(allowed, value) {
		return fmt.Errorf("%s is %.40s; it must be one of %v", flag, fmt.Sprint(value), allowed)
	}
	return nil
}

func within[T cmp.Ordered](flag string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("%s is %v; it must be from %v to %v", flag, value, least, most)
	}
	return nil
}

// fit fills in what was left to the device, and checks the rest against its limits.
func (o *Options) fit(device verbs.DeviceAttr, port verbs.PortAttr) error {
	o.MTU = cmp.Or(o.MTU, port.MTU)
	o.Reads = cmp.Or(o.Reads, device.MaxReads)
	o.Size = cmp.Or(o.Size, o.defaultSize())
	o.SignalEvery = cmp.Or(o.SignalEvery, o.defaultSignalEvery())
	if o.Inline == AutoInline {
		o.Inline = min(defaultInline, device.MaxInline)
	}
	return cmp.Or(
		o.Check(),
		within("-m", o.MTU, 256, port.MTU),
		within("-o", o.Reads, 1, device.MaxReads),
		within("-I", o.Inline, 0, device.MaxInline),
	)
}

func (o *Options) defaultSize() uint32 {
	switch {
	case o.Verb == Atomic:
		return atomicSize
	case o.Latency:
		return 2
	case o.Connection == "UD":
		return uint32(o.MTU)
	}
	return 64 << 10
}

func (o *Options) defaultSignalEvery() int {
	const smallMessage = 8 << 10
	switch {
	case o.PostList > 1:
		return o.PostList
	case o.Latency && o.Verb.Fetches(), o.Size > smallMessage && !o.AllSizes:
		return 1
	}
	return min(100, o.TxDepth)
}

// largest returns the size of the largest message.
func (o *Options) largest() int {
	switch {
	case !o.AllSizes:
		return int(o.Size)
	case o.Connection == "UD":
		return cmp.Or(o.MTU, largestMTU)
	}
	return sweepEnd
}

func (o *Options) sizes() (sizes []int) {
	if !o.AllSizes {
		return []int{int(o.Size)}
	}
	for size := 2; size <= o.largest(); size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

func (o *Options) qpType() verbs.QPType {
	return map[string]verbs.QPType{"RC": verbs.RC, "UC": verbs.UC, "UD": verbs.UD}[o.Connection]
}

func (o *Options) reliable() bool { return o.Connection == "RC" }

// pingPong reports whether the server answers each message with one of its own.
func (o *Options) pingPong() bool { return o.Latency && !o.Verb.Fetches() }

// usesReceives reports whether a message completes a receive. A stream of UC Writes
// does so when it is verified, since nothing else tells the target which have arrived.
func (o *Options) usesReceives() bool {
	return o.Verb == Send || o.Verb == Write && !o.Latency && o.Verify && !o.reliable()
}

// receiveDepth returns each queue pair's share of the receives.
func (o *Options) receiveDepth() int {
	if o.UseSRQ {
		return max(o.RxDepth/max(o.QueuePairs, 1), 1)
	}
	return o.RxDepth
}

// requests returns how many requests all the queues hold together.
func (o *Options) requests() int {
	if o.usesReceives() {
		return o.QueuePairs * (o.TxDepth + o.receiveDepth())
	}
	return o.QueuePairs * o.TxDepth
}

func (o *Options) opcode() verbs.Opcode {
	switch {
	case o.Verb == Send && o.reliable():
		return verbs.OpSend
	case o.Verb == Send:
		return verbs.OpSendImm
	case o.usesReceives():
		return verbs.OpWriteImm
	case o.Verb == Write:
		return verbs.OpWrite
	case o.Verb == Read:
		return verbs.OpRead
	case o.AtomicType == CompareSwap:
		return verbs.OpCompareSwap
	}
	return verbs.OpFetchAdd
}
