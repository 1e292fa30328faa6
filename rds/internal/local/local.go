// Package local carries RDS flows between the sockets of one host, in any
// processes, each through a shared ring of its own.
//
// A socket owns its port by holding an abstract name. A sender connects to that
// name and says who it is; the receiver checks that, and answers with a ring.
// The connection then serves as a doorbell in both directions, and its end is
// the end of the flow, so a flow cannot outlive the socket that it reached.
//
// The ring is part of the receiver's queue, and readers copy straight out of
// it. A datagram counts as acknowledged once it has left the ring. When the
// sender asks and no reader comes, the receiver's process moves the ring's
// contents to its inbox, until the port is congested.
package local

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/weft-rdma/weft/internal/shm"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

// The ring's flags, set by the receiver.
const (
	flagCongested = 1 << iota
	flagClosed    // in good order, so the count of consumed datagrams is exact
)

// helloPrefix and the sender's address are a connection's first message.
const helloPrefix = "rds1 "

const helloTimeout = 5 * time.Second

func name(addr netip.AddrPort) string { return "rds/" + addr.String() }

func parseHello(hello []byte) (netip.AddrPort, error) {
	if len(hello) < len(helloPrefix) || string(hello[:len(helloPrefix)]) != helloPrefix {
		return netip.AddrPort{}, errors.New("the sender speaks another version of the protocol")
	}
	from, err := netip.ParseAddrPort(string(hello[len(helloPrefix):]))
	if err != nil || from.Port() <= wire.ProbePort || from.Addr().Zone() != "" || from.Addr().Is4In6() {
		return netip.AddrPort{}, fmt.Errorf("the sender calls itself %q", hello[len(helloPrefix):])
	}
	return from, nil
}

// BoundElsewhere reports whether another process has addr bound.
func BoundElsewhere(addr netip.AddrPort) bool {
	cred, err := shm.Holder(name(addr))
	return err == nil && addr.Port() != wire.PingPort && int(cred.Pid) != os.Getpid()
}
