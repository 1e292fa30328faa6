//go:build interop

package interop

import (
	"net/netip"
	"testing"

	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// mixedSizes leave room for a datagram's number, and keep frames from lining up
// with TCP's segments.
var mixedSizes = []int{8, 61, 256, 1500, 17, 100, 33}

// transfer sends a stream and checks that it arrives and that the sender knows.
func transfer(t *testing.T, from, to *rdsagent.Socket, stream rdsagent.Stream) {
	t.Helper()
	send := from.Send(to, stream)
	to.Receive(from, stream).Wait()
	send.Wait()
	from.Flush().Wait()
}

// connection names the TCP connection that carries RDS between two addresses.
// The higher one also dials, but only to ask for this one.
func connection(a, b netip.Addr) (client netip.Addr, server netip.AddrPort) {
	if b.Less(a) {
		a, b = b, a
	}
	return a, netip.AddrPortFrom(b, rds.NodePort)
}

// busy reports whether there is one connection and it has carried minBytes,
// which tells a connection in use from one that is only exchanging greetings.
func busy(conns []lab.TCPConn, minBytes int64) bool {
	return len(conns) == 1 && conns[0].Moved >= minBytes
}

// unacked reports whether there is one connection and it has data in flight.
func unacked(conns []lab.TCPConn) bool { return len(conns) == 1 && conns[0].Unacked > 0 }
