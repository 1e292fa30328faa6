package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// An operation is the request that a verbs job posts, or the transfer of a job with cookies.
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
	Depth int  // of the send queue, or fetches outstanding; 0 to suit the job
	Keep  bool // cookies are registered once, and not for each request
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

// outstanding is how many fetches a client has asked for and not yet got.
func (j job) outstanding() int { return max(j.Verbs.Depth, 1) }

func (j job) checkFetch() error {
	switch {
	case j.Verbs.Wait:
		return errors.New("a fetch has no CQ; leave out -wait")
	case j.outstanding() > maxOutstanding:
		return fmt.Errorf("%d fetches outstanding; use 1 to %d", j.outstanding(), maxOutstanding)
	}
	return nil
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
