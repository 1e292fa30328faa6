package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// An operation is the request that a verbs job posts.
type operation string

const (
	opSend     operation = "send"
	opDatagram operation = "ud" // a Send on a UD queue pair; the others use RC
	opWrite    operation = "write"
	opRead     operation = "read"
	opFetchAdd operation = "fetchadd"
)

// A verbsJob is the part of a job that plain messages do not have. Its zero
// value is Sends from Go memory, with both ends spinning on Poll.
type verbsJob struct {
	Op    operation
	Alloc bool // the buffers come from verbs.Alloc
	Wait  bool // CQ.Wait takes the place of Poll
	Depth int  // of the send queue; 0 to suit the job
}

var errOnlyMessages = errors.New("this contender has plain messages only; leave out -op, -alloc, -wait and -depth")

func (v verbsJob) op() operation { return cmp.Or(v.Op, opSend) }

// isPingPong reports whether the two ends take turns. A Read or an atomic is a round trip in itself.
func (j job) isPingPong() bool {
	return j.Work == latency && j.Verbs.Op != opRead && j.Verbs.Op != opFetchAdd
}

// depth is how many requests the sender may have outstanding.
func (j job) depth() int {
	switch {
	case j.Work == latency && !j.isPingPong():
		return 1
	case j.Verbs.Depth > 0:
		return j.Verbs.Depth
	case j.Size >= 256*kib:
		return 16
	case j.Work == latency || j.Size >= kib:
		return 128
	case j.Transport == tcp:
		return 2048 // a completion takes tens of microseconds to come back
	}
	return 256
}

func (j job) checkVerbs() error {
	switch op := j.Verbs.op(); {
	case !slices.Contains([]operation{opSend, opDatagram, opWrite, opRead, opFetchAdd}, op):
		return fmt.Errorf("unknown operation %q; use send, ud, write, read or fetchadd", op)
	case op == opDatagram && j.Work != latency:
		return errors.New("UD drops what a stream sends too fast; use -work latency")
	case op == opFetchAdd && j.Size != wordLen:
		return fmt.Errorf("a fetch-add has %d bytes, not %d", wordLen, j.Size)
	case op == opWrite && j.Work == latency && j.Size%wordLen != 0:
		return fmt.Errorf("the ends spin on a Write's last word, so its size must be a multiple of %d, not %d", wordLen, j.Size)
	case j.Verbs.Depth < 0:
		return fmt.Errorf("depth %d is negative", j.Verbs.Depth)
	}
	return nil
}
