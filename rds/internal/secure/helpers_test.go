package secure

import (
	"crypto/tls"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/testcert"
)

const patience = 30 * time.Second

var addrA, addrB = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::2")

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func identity(t testing.TB, config *tls.Config, own netip.Addr) *Identity {
	t.Helper()
	id, err := New(config, own)
	check(t, err)
	return id
}

func tcpPair(t testing.TB) (dialled, accepted *net.TCPConn) {
	t.Helper()
	l, err := sock.ListenTCP(netip.MustParseAddrPort("127.0.0.1:0"))
	check(t, err)
	defer l.Close()
	dialled, err = sock.DialTCP(t.Context(), netip.Addr{}, sock.AddrPort(l.Addr()))
	check(t, err)
	accepted, err = l.AcceptTCP()
	check(t, err)
	for _, c := range []net.Conn{dialled, accepted} {
		check(t, c.SetDeadline(time.Now().Add(patience)))
		t.Cleanup(func() { c.Close() })
	}
	return dialled, accepted
}

// background runs f, and returns a function that waits for its result.
func background(f func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}

func detach(t testing.TB, c *Conn, tcp *net.TCPConn) *Stream {
	t.Helper()
	s, err := sock.DetachTCP(tcp)
	check(t, err)
	t.Cleanup(s.Close)
	return c.Detach(s.Socket)
}

// streamPair returns both ends of a connection.
func streamPair(t testing.TB) (a, b *Stream) {
	t.Helper()
	ca := testcert.NewCA(t)
	idA, idB := identity(t, ca.Issue(addrA).Config(), addrA), identity(t, ca.Issue(addrB).Config(), addrB)
	tcpA, tcpB := tcpPair(t)
	var connB *Conn
	accepted := background(func() (err error) { connB, err = idB.Handshake(t.Context(), tcpB, false); return err })
	connA, err := idA.Handshake(t.Context(), tcpA, true)
	check(t, err)
	check(t, accepted())
	return detach(t, connA, tcpA), detach(t, connB, tcpB)
}

func vector(segments ...[]byte) (v sock.Vector) {
	for _, s := range segments {
		v.Add(s)
	}
	return v
}
