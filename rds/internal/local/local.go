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
//
// The steps of RDMA are marked messages in the same ring, and their answers go back
// through a second one. A sender of the same user mostly copies by itself (direct.go).
package local

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// The ring's flags, set by the receiver.
const (
	flagCongested = 1 << iota
	flagClosed    // in good order, so the count of consumed datagrams is exact
)

// One of these and the sender's address are a connection's first message.
const (
	helloPrefix  = "rds2 " // asks for a ring
	directPrefix = "map2 " // asks for the means to copy directly
)

// The ring of answers comes last in a flow's memory, and is not touched until there are any.
const answerRingBytes = ring.ControlSize + ring.MaxSize

// Every step and every answer is at most one record, and the window of answers fits their ring.
var pace = flow.Pace{WritePiece: ring.MaxRecord - 64, ReadPiece: ring.MaxRecord - 64, Window: ring.MaxSize / 2}

func splitRings(mem []byte) (records, answers []byte) {
	split := max(len(mem)-answerRingBytes, 0)
	return mem[:split], mem[split:]
}

const helloTimeout = 5 * time.Second

func name(addr netip.AddrPort) string { return "rds/" + addr.String() }

func parseHello(hello []byte) (from netip.AddrPort, direct bool, err error) {
	prefix := string(hello[:min(len(hello), len(helloPrefix))])
	if prefix != helloPrefix && prefix != directPrefix {
		return from, false, errors.New("the sender speaks another version of the protocol")
	}
	from, err = netip.ParseAddrPort(string(hello[len(prefix):]))
	if err != nil || from.Port() <= wire.ProbePort || from.Addr().Zone() != "" || from.Addr().Is4In6() {
		return netip.AddrPort{}, false, fmt.Errorf("the sender calls itself %q", hello[len(prefix):])
	}
	return from, prefix == directPrefix, nil
}

// BoundElsewhere reports whether another process has addr bound, or may have.
func BoundElsewhere(addr netip.AddrPort) bool {
	if addr.Port() <= wire.ProbePort {
		return false
	}
	cred, err := shm.Holder(name(addr))
	return !errors.Is(err, syscall.ECONNREFUSED) && int(cred.Pid) != os.Getpid()
}

// CheckHolder fails unless a process is the one that has addr bound.
func CheckHolder(process unix.Ucred, addr netip.AddrPort) error {
	if owner, err := shm.Holder(name(addr)); err != nil || owner.Uid != process.Uid || owner.Pid != process.Pid {
		return cmp.Or(err, fmt.Errorf("the sender does not hold %v", addr))
	}
	return nil
}
