package rds

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/node"
	"github.com/weft-rdma/weft/rds/internal/rdma"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

var (
	// ErrTruncated means that a datagram was longer than the read buffer. The
	// read returns its start and its source, and the rest is lost.
	ErrTruncated = errors.New("datagram truncated")

	// ErrNodeTaken means that a socket needs TCP, and its IP address's TCP port belongs
	// to the kernel, or to a process of a user other than its own or root. The socket
	// still reaches those of its own host.
	ErrNodeTaken = node.ErrTaken

	// ErrNodeSettings means that Paths, Allow or TLS differ from those of the IP address's node.
	ErrNodeSettings = relay.ErrSettings
)

// Why a region's owner refuses a transfer, which then changes nothing.
var (
	ErrBadCookie  = rdma.ErrBadCookie // it is unknown, released, or for another peer
	ErrOutOfRange = rdma.ErrOutOfRange
	ErrAccess     = rdma.ErrAccess // the region is read-only or write-only
	ErrMisaligned = rdma.ErrMisaligned
)

// A DeliveryError accounts for the datagrams to one destination that were
// accepted and will not be acknowledged. They are the last ones accepted: first
// those in doubt, then those not delivered. All earlier ones arrived.
//
// Every call that was waiting for those datagrams returns it. If none was, then
// the next one does: a write to Dst (which then sends nothing), [Conn.Flush] or
// [Conn.Close]. Later writes start afresh.
type DeliveryError struct {
	Dst          netip.AddrPort
	NotDelivered int   // did not arrive, and never will
	InDoubt      int   // were sent, and any number of the first of them may have arrived
	Err          error // the cause
}

func (e *DeliveryError) Error() string {
	to := "further destinations"
	if e.Dst.IsValid() {
		to = e.Dst.String()
	}
	return fmt.Sprintf("datagrams to %s: %d not delivered, %d in doubt: %v", to, e.NotDelivered, e.InDoubt, e.Err)
}

// Unwrap returns the cause.
func (e *DeliveryError) Unwrap() error { return e.Err }

func deliveryError(r *flow.Report) error {
	return &DeliveryError{r.Dst, r.NotDelivered, r.InDoubt, r.Cause}
}

// explain returns an error that matches an errno and says more than the errno would.
func explain(errno syscall.Errno, format string, args ...any) error {
	return provider.Errorf(errno, format, args...)
}

func invalid(format string, args ...any) error { return explain(syscall.EINVAL, format, args...) }

// opError wraps err, unless it is nil, as package net would. peer may be zero.
func (c *Conn) opError(op string, peer netip.AddrPort, err error) error {
	if err == nil {
		return nil
	}
	e := &net.OpError{Op: op, Net: network, Source: c.addr, Err: err}
	if peer.IsValid() {
		e.Addr = Addr{peer}
	} else {
		e.Source, e.Addr = nil, c.addr
	}
	return e
}
