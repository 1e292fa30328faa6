package iwarp

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
)

// A raw is a peer whose bytes the test spells out, without the codecs.
type raw struct {
	*net.TCPConn
	t *testing.T
}

func newRaw(t *testing.T, c *net.TCPConn) raw {
	t.Cleanup(func() { c.Close() })
	check(c.SetDeadline(time.Now().Add(patience)))
	return raw{c, t}
}

func unhex(s string) []byte { return must(hex.DecodeString(strings.Join(strings.Fields(s), ""))) }

func request(rest string) []byte { return append([]byte("MPA ID Req Frame"), unhex(rest)...) }
func reply(rest string) []byte   { return append([]byte("MPA ID Rep Frame"), unhex(rest)...) }

func fpdus(segments ...string) (stream []byte) {
	for _, segment := range segments {
		content := unhex(segment)
		b := slices.Concat(binary.BigEndian.AppendUint16(nil, uint16(len(content))), content, make([]byte, (4-(2+len(content))%4)%4))
		stream = append(stream, binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))...)
	}
	return stream
}

// Segments that many tests use. A Terminate goes on with its cause.
const (
	emptyWrite = "c140 00000001 0000000000000000"
	firstSend  = "4143 00000000 00000000 00000001 00000000"
	firstRead  = "4141 00000000 00000001 00000001 00000000"
	terminate  = "4147 00000000 00000002 00000001 00000000"
)

func (r raw) put(b []byte) { must(r.Write(b)) }

func (r raw) take(n int) []byte {
	r.t.Helper()
	b := make([]byte, n)
	if n, err := io.ReadFull(r, b); err != nil {
		r.t.Fatalf("read %x of %d bytes: %v", b[:n], len(b), err)
	}
	return b
}

func (r raw) expect(want []byte) {
	r.t.Helper()
	if got := r.take(len(want)); !bytes.Equal(got, want) {
		r.t.Fatalf("read\n%x, want\n%x", got, want)
	}
}

func (r raw) expectEOF() {
	r.t.Helper()
	if rest, err := io.ReadAll(r); len(rest) > 0 || err != nil {
		r.t.Fatalf("read %x and %v, want the end of the stream", rest, err)
	}
	r.Close()
}

// rawRequest connects, sends bytes, and has them read as a request.
func rawRequest(t *testing.T, space provider.PortSpace, b []byte) (raw, *Conn, error) {
	l, addr := listen(t)
	defer l.Close()
	peer := newRaw(t, must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr))))
	peer.put(b)
	c, err := ReadRequest(t.Context(), must(l.AcceptTCP()), space)
	if err == nil {
		t.Cleanup(c.Close)
	}
	return peer, c, err
}

// rawInitiator returns a responder, not yet started, whose peer sent an enhanced request with those flags and limits.
func rawInitiator(t *testing.T, flags, limits string) (raw, *end) {
	engine := newEngine(t)
	peer, c, err := rawRequest(t, provider.SpaceTCP, request(flags+"02 0004"+limits))
	check(err)
	check(c.Accept(provider.Offer{IRD: 1, ORD: 1}))
	peer.take(24)
	return peer, newEnd(t, engine, c)
}

// rawResponder returns a started initiator whose peer is not Weft.
func rawResponder(t *testing.T) (raw, *end) { return rawResponderWith(t, "40") }

func rawResponderWith(t *testing.T, flags string) (raw, *end) {
	engine := newEngine(t)
	l, addr := listen(t)
	dialled := dialLater(t.Context(), addr, provider.SpaceTCP, 1, provider.Offer{})
	peer := newRaw(t, must(l.AcceptTCP()))
	peer.take(20)
	peer.put(reply(flags + "01 0000"))
	result := await(t, "Dial", dialled)
	check(result.err)
	e := newEnd(t, engine, result.conn)
	e.Start()
	return peer, e
}
