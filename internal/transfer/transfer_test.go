package transfer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/weft-rdma/weft/rds"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patient   = time.Minute
	impatient = 300 * time.Millisecond
)

func listen(t *testing.T, addr netip.AddrPort, timeout time.Duration) *Endpoint {
	t.Helper()
	if !addr.IsValid() {
		addr = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), 7}), 0)
	}
	e, err := Listen(addr, rds.Config{Timeout: timeout})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(e.Close)
	return e
}

var anywhere netip.AddrPort

// An end is a call of Send or Receive in progress.
type end struct {
	*Endpoint
	interrupt context.CancelFunc
	done      chan error
}

func start(t *testing.T, e *Endpoint, run func(context.Context) (uint64, error)) *end {
	ctx, interrupt := context.WithCancel(t.Context())
	started := &end{Endpoint: e, interrupt: interrupt, done: make(chan error, 1)}
	go func() {
		_, err := run(ctx)
		started.done <- err
	}()
	return started
}

func startSend(t *testing.T, e *Endpoint, dst netip.AddrPort, input io.Reader) *end {
	return start(t, e, func(ctx context.Context) (uint64, error) { return Send(ctx, e, dst, input) })
}

func startReceive(t *testing.T, e *Endpoint, output io.WriteCloser) *end {
	return start(t, e, func(ctx context.Context) (uint64, error) { return Receive(ctx, e, output) })
}

// expect waits for the end's verdict: success if part is empty, or else an error that contains it.
func (e *end) expect(t *testing.T, part string) {
	t.Helper()
	if err := <-e.done; (err == nil) != (part == "") || err != nil && !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want %q", err, part)
	}
}

type sink struct {
	bytes.Buffer
	closeErr error
}

func (s *sink) Close() error { return s.closeErr }

// A stream is a transfer whose first line has come through, and whose input is still open.
type stream struct {
	sender, receiver *end
	input            *io.PipeWriter
	output           *io.PipeReader
}

func startStream(t *testing.T, senderTimeout, receiverTimeout time.Duration) *stream {
	t.Helper()
	senderInput, input := io.Pipe()
	output, receiverOutput := io.Pipe()
	t.Cleanup(func() { _, _ = input.Close(), output.Close() })
	s := &stream{input: input, output: output, receiver: startReceive(t, listen(t, anywhere, receiverTimeout), receiverOutput)}
	s.sender = startSend(t, listen(t, anywhere, senderTimeout), s.receiver.Addr(), senderInput)
	s.pass(t, "first\n")
	return s
}

func (s *stream) pass(t *testing.T, line string) {
	t.Helper()
	_, _ = io.WriteString(s.input, line)
	got := make([]byte, len(line))
	if _, err := io.ReadFull(s.output, got); err != nil || string(got) != line {
		t.Fatalf("sent %q, got %q, %v", line, got, err)
	}
}

func (s *stream) finish(t *testing.T) {
	t.Helper()
	s.pass(t, "last\n")
	_ = s.input.Close()
	s.sender.expect(t, "")
	s.receiver.expect(t, "")
}

// flood fills the receiver's queue, since nothing reads its output.
func (s *stream) flood() {
	go func() {
		_, _ = s.input.Write(make([]byte, floodSize))
		_ = s.input.Close()
	}()
}

const floodSize = 24 << 20

func TestStreamArrivesIdentical(t *testing.T) {
	t.Parallel()
	for _, size := range []int{0, 1, datagramSize - headerLen, datagramSize, 10<<20 + 1} {
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		var got sink
		receiver := startReceive(t, listen(t, anywhere, patient), &got)
		startSend(t, listen(t, anywhere, patient), receiver.Addr(), iotest.DataErrReader(bytes.NewReader(data))).expect(t, "")
		if receiver.expect(t, ""); !bytes.Equal(got.Bytes(), data) {
			t.Errorf("%d bytes came out as %d others", size, got.Len())
		}
	}
}

func TestSlowEndsOutlastTheTimeout(t *testing.T) {
	t.Parallel()
	const timeout = time.Second
	s := startStream(t, timeout, timeout)
	time.Sleep(timeout * 3 / 2)
	s.flood()
	time.Sleep(timeout * 3 / 2)
	if n, err := io.Copy(io.Discard, s.output); n != floodSize || err != nil {
		t.Errorf("got %d bytes, %v", n, err)
	}
	s.sender.expect(t, "")
	s.receiver.expect(t, "")
}

func TestEachEndLearnsWhyTheOtherFailed(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		fail             func(*stream)
		sender, receiver string
	}{
		"unreadable input":     {func(s *stream) { s.input.CloseWithError(syscall.EIO) }, "input/output", "sender failed: input/output"},
		"full disk":            {func(s *stream) { s.output.CloseWithError(syscall.ENOSPC); s.flood() }, "receiver failed: no space", "no space"},
		"interrupted sender":   {func(s *stream) { s.sender.interrupt() }, "canceled", "sender failed"},
		"interrupted receiver": {func(s *stream) { s.flood(); s.receiver.interrupt() }, "receiver failed", "canceled"},
	} {
		t.Run(name, func(t *testing.T) {
			s := startStream(t, patient, patient)
			tc.fail(s)
			s.sender.expect(t, tc.sender)
			s.receiver.expect(t, tc.receiver)
		})
	}
}

func TestFailureToCloseIsNotConfirmed(t *testing.T) {
	t.Parallel()
	receiver := startReceive(t, listen(t, anywhere, patient), &sink{closeErr: errors.New("over quota")})
	startSend(t, listen(t, anywhere, patient), receiver.Addr(), strings.NewReader("data")).expect(t, "over quota")
	receiver.expect(t, "over quota")
}

func TestSenderGivesUpOnAPortThatIsNoReceiver(t *testing.T) {
	t.Parallel()
	mute := listen(t, anywhere, patient)
	startSend(t, listen(t, anywhere, impatient), mute.Addr(), strings.NewReader("data")).expect(t, "no receiver answered")
}

func TestOthersDoNotDisturbAStream(t *testing.T) {
	t.Parallel()
	s := startStream(t, patient, patient)
	stranger := listen(t, anywhere, patient)
	for _, stray := range [][]byte{nil, []byte("hello"), make([]byte, 1<<20), frame{kind: kindEnd, position: 6}.append(nil), frame{kind: kindConfirm}.append(nil)} {
		for _, dst := range []netip.AddrPort{s.sender.Addr(), s.receiver.Addr()} {
			if _, err := stranger.conn.WriteToAddrPort(stray, dst); err != nil {
				t.Fatal(err)
			}
		}
	}
	if err := stranger.conn.Flush(t.Context()); err != nil {
		t.Fatal(err)
	}
	stranger.Close()
	untouched := strings.NewReader("second")
	if startSend(t, listen(t, anywhere, patient), s.receiver.Addr(), untouched).expect(t, "busy with another sender"); untouched.Len() == 0 {
		t.Error("a refused sender consumed its input")
	}
	s.finish(t)
}

// openByHand starts a stream whose frames the test writes itself.
func openByHand(t *testing.T) (link, *end) {
	t.Helper()
	receiver := startReceive(t, listen(t, anywhere, patient), new(sink))
	l := link{Endpoint: listen(t, anywhere, patient), peer: receiver.Addr(), stream: 1}
	if err := l.send(frame{kind: kindOpen}); err != nil {
		t.Fatal(err)
	}
	return l, receiver
}

func TestReceiverNoticesAGap(t *testing.T) {
	t.Parallel()
	l, receiver := openByHand(t)
	_ = l.send(frame{kind: kindData, body: []byte("abc")})
	_ = l.send(frame{kind: kindEnd, position: 4})
	receiver.expect(t, "jumps from byte 3 to byte 4")
}

func TestRestartedSenderDoesNotContinueTheStream(t *testing.T) {
	t.Parallel()
	l, receiver := openByHand(t)
	startSend(t, l.Endpoint, l.peer, strings.NewReader("again")).expect(t, "restarted")
	receiver.expect(t, "restarted")
}

func TestRestartedReceiverRefusesTheRest(t *testing.T) {
	t.Parallel()
	receiver := startReceive(t, listen(t, anywhere, patient), new(sink))
	l := link{Endpoint: listen(t, anywhere, patient), peer: receiver.Addr(), stream: 1}
	_ = l.send(frame{kind: kindData, position: 100, body: []byte("abc")})
	if f, _, err := l.readFrame(make([]byte, 1024)); f.kind != kindRefuse || err != nil {
		t.Errorf("got %+v, %v; want a refusal", f, err)
	}
}

func FuzzFrame(f *testing.F) {
	f.Add(frame{kind: kindData, stream: 1, position: 2, body: []byte("abc")}.append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if parsed, ok := parseFrame(b); ok && !bytes.Equal(parsed.append(nil)[8:], b[8:]) {
			t.Fatalf("%x parsed as %+v", b, parsed)
		}
	})
}
