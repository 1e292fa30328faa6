package rds_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/rds"
)

// patience bounds waits that end at once unless something is broken.
const patience = 60 * time.Second

func TestMain(m *testing.M) {
	switch role := os.Getenv(childRole); role {
	case "":
		goleak.VerifyTestMain(m)
	case "puppet":
		runPuppet()
	default:
		runChild(role)
	}
}

// newHost returns a loopback address that no other test, in any process, is likely to use.
func newHost() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(254)), byte(rand.IntN(256)), byte(1 + rand.IntN(254))})
}

// orderedHosts matters because the lower address dials.
func orderedHosts() (lower, higher netip.Addr) {
	lower, higher = newHost(), newHost()
	if higher.Less(lower) {
		return higher, lower
	}
	return lower, higher
}

// A path is a way from one host to another.
type path struct {
	from, to netip.Addr
	config   rds.Config
}

var overTCP = rds.Config{DisableSharedMemory: true}

// onEachPath is onEachHostedPath, and TCP between sockets whose nodes other processes host.
func onEachPath(t *testing.T, test func(*testing.T, path)) {
	onEachHostedPath(t, test)
	onAttachedPath(t, test)
}

func onAttachedPath(t *testing.T, test func(*testing.T, path)) {
	t.Run("tcp-attached", func(t *testing.T) {
		t.Parallel()
		p := path{newHost(), newHost(), overTCP}
		p.hostElsewhere(t)
		test(t, p)
	})
}

// onEachHostedPath runs a test on shared memory, and on TCP from both sides of the dialling rule.
func onEachHostedPath(t *testing.T, test func(*testing.T, path)) {
	t.Run("shm", func(t *testing.T) {
		t.Parallel()
		test(t, path{from: newHost(), to: newHost()})
	})
	onEachTCPPath(t, test)
}

func onEachTCPPath(t *testing.T, test func(*testing.T, path)) {
	t.Run("tcp-dialling", func(t *testing.T) {
		t.Parallel()
		lower, higher := orderedHosts()
		test(t, path{lower, higher, overTCP})
	})
	t.Run("tcp-knocking", func(t *testing.T) {
		t.Parallel()
		lower, higher := orderedHosts()
		test(t, path{higher, lower, overTCP})
	})
}

// hostElsewhere starts a process on each address, to which later sockets attach.
func (p path) hostElsewhere(t *testing.T) (from, to *puppet) {
	return startPuppet(t, anyPort(p.from), p.config), startPuppet(t, anyPort(p.to), p.config)
}

func (p path) sender(t testing.TB) *rds.Conn {
	return listen(t, p.config, netip.AddrPortFrom(p.from, 0))
}
func (p path) receiver(t testing.TB) *rds.Conn {
	return listen(t, p.config, netip.AddrPortFrom(p.to, 0))
}

func listen(t testing.TB, config rds.Config, addr netip.AddrPort) *rds.Conn {
	t.Helper()
	c, err := config.Listen(addr.String())
	must(t, err)
	must(t, c.SetDeadline(time.Now().Add(patience)))
	t.Cleanup(func() { abort(c) })
	return c
}

// abort closes c without waiting for anyone.
func abort(c *rds.Conn) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = c.Shutdown(ctx)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func wantReport(t testing.TB, err error) *rds.DeliveryError {
	t.Helper()
	report, ok := errors.AsType[*rds.DeliveryError](err)
	if !ok {
		t.Fatalf("got error %v, want a DeliveryError", err)
	}
	return report
}

func within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// background runs f, and returns a function that waits for it and fails the test on its error.
func background(t testing.TB, f func() error) (wait func()) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() {
		t.Helper()
		must(t, <-done)
	}
}

var noise = func() []byte {
	b := make([]byte, 2*rds.MaxDatagram)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// A stream gives the size of each of a numbered run of datagrams, whose
// contents follow from the number.
type stream func(i int) int

func sized(size int) stream { return func(int) int { return size } }

// mixed is mostly small datagrams, with every size up to the largest among them.
func mixed(i int) int {
	r := rand.New(rand.NewPCG(1, uint64(i)))
	if r.IntN(50) > 0 {
		return r.IntN(300)
	}
	return r.IntN(1 + 1<<r.IntN(21))
}

func (s stream) datagram(i int, buf []byte) []byte {
	buf = append(buf[:0], noise[i*8%rds.MaxDatagram:][:s(i)]...)
	copy(buf, binary.LittleEndian.AppendUint64(nil, uint64(i)))
	return buf
}

func (s stream) send(c *rds.Conn, dst netip.AddrPort, first, end int) error {
	var buf []byte
	for i := first; i < end; i++ {
		buf = s.datagram(i, buf)
		if n, err := c.WriteToAddrPort(buf, dst); err != nil || n != len(buf) {
			return fmt.Errorf("datagram %d: wrote %d of %d bytes: %w", i, n, len(buf), err)
		}
	}
	return nil
}

func (s stream) receive(c *rds.Conn, src netip.AddrPort, first, end int) error {
	got, want := make([]byte, rds.MaxDatagram), []byte(nil)
	for i := first; i < end; i++ {
		n, from, err := c.ReadFromAddrPort(got)
		if err != nil {
			return fmt.Errorf("datagram %d: %w", i, err)
		}
		if want = s.datagram(i, want); from != src || !bytes.Equal(got[:n], want) {
			return fmt.Errorf("datagram %d: got %d bytes from %v starting %x, want %d from %v", i, n, from, got[:min(n, 8)], len(want), src)
		}
	}
	return nil
}

// exchange checks that one datagram gets from a to b.
func exchange(t testing.TB, a, b *rds.Conn) {
	t.Helper()
	must(t, sized(100).send(a, b.LocalAddrPort(), 7, 8))
	must(t, sized(100).receive(b, a.LocalAddrPort(), 7, 8))
}

func wantSilence(t testing.TB, c *rds.Conn) {
	t.Helper()
	must(t, c.SetReadDeadline(time.Now().Add(30*time.Millisecond)))
	_, _, err := c.ReadFromAddrPort(make([]byte, 16))
	wantError(t, err, os.ErrDeadlineExceeded)
	must(t, c.SetReadDeadline(time.Now().Add(patience)))
}

// describeSelf is what rds-info would show for this process.
func describeSelf() inspect.RDS { return rds.Describe() }

func connection(local, remote netip.Addr) inspect.Connection {
	for _, c := range describeSelf().Connections {
		if c.Local.Addr() == local && c.Remote.Addr() == remote {
			return c
		}
	}
	return inspect.Connection{}
}

func socket(c *rds.Conn) inspect.Socket {
	for _, s := range describeSelf().Sockets {
		if s.Addr == c.LocalAddrPort() {
			return s
		}
	}
	return inspect.Socket{}
}
