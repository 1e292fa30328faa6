package secure

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/testcert"
)

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

// A tap can keep what a stock peer writes, for the test to send as it likes. It counts what the peer reads.
type tap struct {
	*net.TCPConn
	kept *bytes.Buffer
	read int
}

func (p *tap) Write(b []byte) (int, error) {
	if p.kept != nil {
		return p.kept.Write(b)
	}
	return p.TCPConn.Write(b)
}

func (p *tap) Read(b []byte) (int, error) {
	n, err := p.TCPConn.Read(b)
	p.read += n
	return n, err
}

// A rig is a connection between this package and crypto/tls, just after the handshake.
type rig struct {
	*testing.T
	conn *Conn
	tcp  *net.TCPConn
	peer *tls.Conn
	tap  *tap
}

func newRig(t *testing.T) rig {
	ca := testcert.NewCA(t)
	ours, theirs := tcpPair(t)
	r := rig{T: t, tcp: ours, tap: &tap{TCPConn: theirs}}
	config := ca.Issue(addrB).Config()
	config.DynamicRecordSizingDisabled = true
	r.peer = stock(r.tap, config, false)
	shaken := background(r.peer.Handshake)
	var err error
	r.conn, err = identity(t, ca.Issue(addrA).Config(), addrA).Handshake(t.Context(), ours, false)
	check(t, errors.Join(err, shaken()))
	return r
}

func (r rig) detach() *Stream { return detach(r, r.conn, r.tcp) }

// seal returns the peer's records for texts, unsent.
func (r rig) seal(texts ...string) []byte {
	r.tap.kept = new(bytes.Buffer)
	defer func() { r.tap.kept = nil }()
	for _, text := range texts {
		_, err := r.peer.Write([]byte(text))
		check(r, err)
	}
	return r.tap.kept.Bytes()
}

func (r rig) send(raw []byte) {
	_, err := r.tap.TCPConn.Write(raw)
	check(r, err)
}

// deliver also waits until all of raw is in the socket of s.
func (r rig) deliver(s *Stream, raw []byte) {
	r.send(raw)
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(50 * time.Microsecond) {
		if n, _ := unix.IoctlGetInt(s.socket.FD(), unix.SIOCINQ); n >= len(raw) {
			return
		}
	}
	r.Fatal("the bytes did not arrive")
}

func await(s *Stream, event int16) error {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(s.socket.FD()), Events: event}}, int(patience.Milliseconds()))
		if n == 0 {
			return errors.New("the socket did not become ready")
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func wantRead(t *testing.T, s *Stream, room int, want string, buffered bool) {
	t.Helper()
	buf := make([]byte, room)
	if n, err := s.Read(buf); err != nil || string(buf[:n]) != want || s.Buffered() != buffered {
		t.Fatalf("read %q, %v, and Buffered is %v; want %q and %v", buf[:n], err, s.Buffered(), want, buffered)
	}
}

// readAll reads as a node does, sleeping on the socket unless something is buffered, until it has limit bytes.
func readAll(s *Stream, limit int) (all []byte, err error) {
	buf := make([]byte, 300<<10)
	for sizes := rand.New(rand.NewPCG(1, 1)); len(all) < limit && err == nil; {
		if !s.Buffered() {
			if err := await(s, unix.POLLIN); err != nil {
				return all, err
			}
		}
		var n int
		n, err = s.Read(buf[:1+sizes.IntN(len(buf)>>sizes.IntN(12))])
		all = append(all, buf[:n]...)
	}
	return all, err
}

// writeAll sends data in vectors that mix headers with long runs.
func writeAll(s *Stream, data []byte) error {
	for sizes := rand.New(rand.NewPCG(2, 2)); len(data) > 0 || s.Backlogged(); {
		var v sock.Vector
		for rest := data; len(rest) > 0 && len(v) < 9; {
			n := min(len(rest), []int{1, 16, 16, 5000, maxPlaintext, 256 << 10}[sizes.IntN(6)])
			v.Add(rest[:n])
			rest = rest[n:]
		}
		n, err := s.Write(v)
		if data = data[n:]; err == nil && s.Backlogged() {
			err = await(s, unix.POLLOUT)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func TestRecordsSplitAtEveryByte(t *testing.T) {
	r := newRig(t)
	s := r.detach()
	const first, second = "first", "the second"
	for cut := 1; cut < len(first+second)+2*overhead; cut++ {
		raw, early, late := r.seal(first, second), "", first+second
		if cut >= len(first)+overhead {
			early, late = first, second
		}
		r.deliver(s, raw[:cut])
		wantRead(t, s, max(len(early), 1), early, false)
		wantRead(t, s, 100, "", false)
		r.deliver(s, raw[cut:])
		wantRead(t, s, 100, late, false)
	}
	if s.in.pooled != nil || s.out.pooled != nil {
		t.Error("an idle stream holds a buffer")
	}
}

func TestBufferedUntilTheLastByteIsRead(t *testing.T) {
	r := newRig(t)
	s := r.detach()
	r.deliver(s, r.seal("ab", "cd"))
	wantRead(t, s, 1, "a", true)
	wantRead(t, s, 1, "b", true)
	wantRead(t, s, 1, "c", true)
	wantRead(t, s, 1, "d", false)
}

func TestDetachKeepsWhatWasReadAhead(t *testing.T) {
	const hello, rest, next = "hello", "+rest", "next"
	for extra := range len(next) + overhead + 1 {
		r := newRig(t)
		raw := r.seal(hello+rest, next)
		cut := len(hello+rest) + overhead + extra
		r.send(raw[:cut])
		_, err := io.ReadFull(r.conn, make([]byte, len(hello)))
		check(t, err)
		s := r.detach()
		if !s.Buffered() {
			t.Fatal("the rest of the hello's record is not reported")
		}
		r.send(raw[cut:])
		if got, err := readAll(s, len(rest+next)); err != nil || string(got) != rest+next {
			t.Fatalf("%d bytes ahead: read %q, %v", extra, got, err)
		}
	}
}

func TestTheEndComesAfterTheData(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(rig)
		want string
	}{
		"hang-up":      {func(rig) {}, io.EOF.Error()},
		"close_notify": {func(r rig) { check(r, r.peer.CloseWrite()) }, io.EOF.Error()},
		"cut short":    {func(r rig) { r.send(r.seal("lost")[:10]) }, io.ErrUnexpectedEOF.Error()},
		"oversized":    {func(r rig) { r.send([]byte{23, 3, 3, 0xff, 0xff}) }, "tls: oversized record received with length 65535"},
		"damaged":      {func(r rig) { raw := r.seal("lost"); raw[7] ^= 1; r.send(raw) }, "local error: tls: bad record MAC"},
	} {
		r := newRig(t)
		s := r.detach()
		r.send(r.seal("data"))
		c.end(r)
		check(t, r.tap.CloseWrite())
		if got, err := readAll(s, 100); string(got) != "data" || err.Error() != c.want || s.Buffered() {
			t.Errorf("%s: read %q and %v, want the data and %s", name, got, err, c.want)
		}
		if name == "damaged" {
			_, err := r.peer.Read(make([]byte, 1))
			wantError(t, err, "remote error: tls: bad record MAC") // written from within Read
		}
	}
}

func TestWriteFillsRecordsAcrossSegments(t *testing.T) {
	r := newRig(t)
	s, data := r.detach(), noise(3*maxPlaintext)
	r.tap.read = 0
	if n, err := s.Write(vector(data[:16], data[16:40000], data[40000:40016], data[40016:])); n != len(data) || err != nil {
		t.Fatalf("took %d bytes, %v", n, err)
	}
	wrote := background(func() error { return writeAll(s, nil) })
	got := make([]byte, len(data))
	_, err := io.ReadFull(r.peer, got)
	if check(t, errors.Join(err, wrote())); !bytes.Equal(got, data) || r.tap.read != len(data)+3*overhead {
		t.Errorf("the data differs, or its %d bytes on the wire are not 3 full records", r.tap.read)
	}
}

func TestBacklogIsBoundedAndTakesNothing(t *testing.T) {
	r := newRig(t)
	s, data := r.detach(), noise(16<<20)
	check(t, unix.SetsockoptInt(s.socket.FD(), unix.SOL_SOCKET, unix.SO_SNDBUF, 64<<10))
	taken := 0
	for n := -1; n != 0; taken += n {
		var err error
		n, err = s.Write(vector(data[taken:]))
		if check(t, err); !s.Backlogged() {
			t.Fatal("a peer that reads nothing has taken it all")
		}
	}
	got := make([]byte, taken)
	read := background(func() error { _, err := io.ReadFull(r.peer, got); return err })
	for done := false; !done; {
		var err error
		check(t, await(s, unix.POLLOUT))
		done, err = s.Flush()
		check(t, err)
	}
	if check(t, read()); !bytes.Equal(got, data[:taken]) || s.Backlogged() || s.out.pooled != nil {
		t.Error("what was taken did not arrive, or is still kept")
	}
}

func TestWriteToAPeerThatIsGoneFails(t *testing.T) {
	r := newRig(t)
	s := r.detach()
	check(t, r.tap.Close())
	err := writeAll(s, noise(16<<20))
	if _, again := s.Flush(); err == nil || again == nil || s.Backlogged() {
		t.Errorf("got %v and then %v, want lasting errors and no backlog", err, again)
	}
}

func TestReaderAndWriterRunTogether(t *testing.T) {
	r := newRig(t)
	s, data := r.detach(), noise(8<<20)
	echoed := background(func() error { _, err := io.CopyN(r.peer, r.peer, int64(len(data))); return err })
	wrote := background(func() error { return writeAll(s, data) })
	got, err := readAll(s, len(data))
	if check(t, errors.Join(err, wrote(), echoed())); !bytes.Equal(got, data) {
		t.Error("the echo differs")
	}
}

func TestAnswersThatThePeerNeverReadsAreBounded(t *testing.T) {
	a, _ := streamPair(t)
	var err error
	for i := 0; err == nil && i < 1<<16; i++ {
		_, err = a.conn.wire.Write(make([]byte, 1<<10))
	}
	if !errors.Is(err, errKeyUpdateFlood) {
		t.Errorf("got %v, want the stream to fail", err)
	}
}
