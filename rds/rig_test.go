package rds_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/weft-rdma/weft/rds"
)

// A transport is one of the ways in which a transfer reaches a cookie's owner.
type transport struct {
	name     string
	config   rds.Config
	alloc    bool // regions are the allocator's memory
	apart    bool // the owner is another process
	attached bool // other processes host both nodes
}

var (
	directTransports = []transport{
		{name: "direct-alloc", alloc: true},
		{name: "direct-heap"},
		{name: "direct-alloc-apart", alloc: true, apart: true},
		{name: "direct-heap-apart", apart: true},
	}
	tcpTransports = []transport{
		{name: "tcp", config: overTCP},
		{name: "tcp-attached", config: overTCP, attached: true},
	}
	// On these, nothing happens to a region unless its owner's process runs.
	indirectTransports = append([]transport{{name: "ring", config: rds.Config{DisableDirectCopy: true}}}, tcpTransports...)
	allTransports      = slices.Concat(directTransports, indirectTransports)
)

// with returns changed copies of the transports.
func with(transports []transport, change func(*transport)) []transport {
	transports = slices.Clone(transports)
	for i := range transports {
		change(&transports[i])
	}
	return transports
}

func apart(transports []transport) []transport {
	return with(transports, func(tr *transport) { tr.apart = true })
}

// A rig is a socket that makes transfers, and the owner of the regions.
type rig struct {
	t *testing.T
	transport
	c     *rds.Conn
	owner *puppet
}

func onTransports(t *testing.T, transports []transport, test func(*testing.T, *rig)) {
	for _, tr := range transports {
		t.Run(tr.name, func(t *testing.T) {
			t.Parallel()
			test(t, newRig(t, tr))
		})
	}
}

func onEachTransport(t *testing.T, test func(*testing.T, *rig)) { onTransports(t, allTransports, test) }

func newRig(t *testing.T, tr transport) *rig {
	p := path{newHost(), newHost(), tr.config}
	if tr.attached {
		p.hostElsewhere(t)
	}
	r := &rig{t: t, transport: tr, c: p.sender(t)}
	r.startOwner(netip.AddrPortFrom(p.to, 4000))
	if !tr.config.DisableDirectCopy && !tr.config.DisableSharedMemory {
		r.awaitDirectCopies()
	}
	return r
}

// awaitDirectCopies gets past a flow's first transfers, which take the ring.
func (r *rig) awaitDirectCopies() {
	l, done := r.borrow(Offer{Size: 1}), make([]rds.Completion, 1)
	x := notifying(l.write(0, []byte{0}), rds.NotifyAll, 0)
	x.Silent = true
	eventually(r.t, "a transfer is complete when RDMA returns", func() bool {
		must(r.t, r.post(x))
		atOnce := r.c.PollCompletions(done) == 1
		if !atOnce {
			r.completions(1)
		}
		return atOnce
	})
	r.release(l)
}

func (r *rig) startOwner(addr netip.AddrPort) {
	if r.apart {
		r.owner = startPuppet(r.t, addr, r.config)
	} else {
		r.owner = localPuppet(r.t, addr, r.config)
	}
}

// from returns the rig with another socket making the transfers.
func (r *rig) from(addr netip.AddrPort) *rig {
	other := *r
	other.c = listen(r.t, r.config, addr)
	return &other
}

// neighbour is from, with another port of the same address.
func (r *rig) neighbour() *rig { return r.from(netip.AddrPortFrom(r.c.LocalAddrPort().Addr(), 0)) }

// borrow has the owner make a region and send its cookie.
func (r *rig) borrow(o Offer) *loan {
	r.t.Helper()
	o.Alloc, o.To = r.alloc, r.c.LocalAddrPort()
	l := newLoan(o, ask[rds.Cookie](r.t, r.owner, "Lend", o))
	if _, from, cookie, err := r.c.ReadCookie(nil); err != nil || from != r.owner.addr || cookie != l.cookie || cookie == 0 {
		r.t.Fatalf("got cookie %v from %v, want %v from %v: %v", cookie, from, l.cookie, r.owner.addr, err)
	}
	return l
}

func (r *rig) release(l *loan) {
	r.t.Helper()
	if wasLive := ask[bool](r.t, r.owner, "Release", l.cookie); wasLive == l.released {
		r.t.Fatalf("Release found the cookie live: %v, want %v", wasLive, !l.released)
	}
	l.released = true
}

// post queues a transfer to the owner. Its ACK, if it has one, is its token.
func (r *rig) post(x rds.Transfer) error {
	var ack []byte
	if !x.Silent {
		ack = ackOf(x.Token)
	}
	return r.c.RDMA(&x, ack, r.owner.addr)
}

func ackOf(token uint64) []byte { return fmt.Append(nil, "ACK ", token) }

func (r *rig) completions(count int) []rds.Completion {
	r.t.Helper()
	done, err := awaitCompletions(within(r.t, patience), r.c, count)
	must(r.t, err)
	return done
}

func awaitCompletions(ctx context.Context, c *rds.Conn, count int) ([]rds.Completion, error) {
	done := make([]rds.Completion, count)
	for got := 0; got < count; {
		n, err := c.WaitCompletions(ctx, done[got:])
		if got += n; err != nil {
			return nil, fmt.Errorf("after %d of %d completions: %w", got, count, err)
		}
	}
	return done, nil
}

// complete makes one silent transfer and waits for it. Any goroutine may call it, if no other uses the socket.
func (r *rig) complete(x rds.Transfer) (rds.Completion, error) {
	x.Silent, x.Notify = true, rds.NotifyAll
	if err := r.post(x); err != nil {
		return rds.Completion{}, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	done, err := awaitCompletions(ctx, r.c, 1)
	if err != nil {
		return rds.Completion{}, err
	}
	return done[0], done[0].Err
}

func (r *rig) flush() error { return r.c.Flush(within(r.t, patience)) }

func (r *rig) wantNoCompletion() {
	r.t.Helper()
	if done := make([]rds.Completion, 1); r.c.PollCompletions(done) != 0 {
		r.t.Fatalf("got a completion that was not asked for: %+v", done[0])
	}
}

// wantACKs checks that the owner gets these ACKs and no others, and that datagrams still flow.
func (r *rig) wantACKs(tokens ...uint64) {
	r.t.Helper()
	const end = 1<<64 - 1
	_, err := r.c.WriteToAddrPort(ackOf(end), r.owner.addr)
	must(r.t, err)
	for _, token := range append(tokens, end) {
		if got := ask[[]byte](r.t, r.owner, "Read", 0); !bytes.Equal(got, ackOf(token)) {
			r.t.Fatalf("the owner read %q, want %q", got, ackOf(token))
		}
	}
}

// wantMemory compares the owner's memory, margins included, with the model's.
func (r *rig) wantMemory(loans ...*loan) {
	r.t.Helper()
	for _, l := range loans {
		must(r.t, difference("the owner's memory", ask[[]byte](r.t, r.owner, "Peek", Span{l.cookie, 0, l.total()}), l.memory))
	}
}

// run makes the transfers back to back, and holds their completions, their
// results, their ACKs and the owner's memory to the model of the loans.
func (r *rig) run(loans []*loan, transfers ...rds.Transfer) {
	r.t.Helper()
	var wants []outcome
	var acks []uint64
	for i, x := range transfers {
		x.Token, x.Notify = uint64(i), rds.NotifyAll
		want := predict(loans, x)
		if wants = append(wants, want); want.refusals == nil && !x.Silent {
			acks = append(acks, x.Token)
		}
		must(r.t, r.post(x))
	}
	for i, got := range r.completions(len(transfers)) {
		x := transfers[i]
		if got.Token != uint64(i) || got.Dst != r.owner.addr {
			r.t.Fatalf("completion %d is %+v", i, got)
		}
		if err := wants[i].check(x, got); err != nil {
			r.t.Fatalf("transfer %d of %d (op %v, %d bytes at %d): %v", i, len(transfers), x.Op, length(x.Local), x.Offset, err)
		}
	}
	r.wantACKs(acks...)
	r.wantMemory(loans...)
}

// check is run, for one loan.
func (r *rig) check(l *loan, transfers ...rds.Transfer) {
	r.t.Helper()
	r.run([]*loan{l}, transfers...)
}

func (l *loan) write(offset uint64, segments ...[]byte) rds.Transfer {
	return rds.Transfer{Op: rds.OpWrite, Cookie: l.cookie, Offset: offset, Local: segments}
}

// read is fenced, or else it might see what is written after it.
func (l *loan) read(offset uint64, segments ...[]byte) rds.Transfer {
	return rds.Transfer{Op: rds.OpRead, Cookie: l.cookie, Offset: offset, Local: segments, Fence: true}
}

func (l *loan) add(offset, amount uint64) rds.Transfer {
	return rds.Transfer{Op: rds.OpFetchAdd, Cookie: l.cookie, Offset: offset, Add: amount}
}

// everyOp returns one transfer of each kind, all of which would change or fetch 8 bytes.
func (l *loan) everyOp(offset uint64) []rds.Transfer {
	current := binary.NativeEndian.Uint64(l.memory[l.start():])
	transfers := []rds.Transfer{
		{Op: rds.OpCompareSwap, Compare: current, Swap: ^current},
		{Op: rds.OpMaskedCompareSwap, Swap: 0x5555, SwapMask: 0xFFFF},
		{Op: rds.OpFetchAdd, Add: 1},
		{Op: rds.OpMaskedFetchAdd, Add: 1, NoCarry: 1},
		l.read(0, make([]byte, 8)),
		l.write(0, []byte("replaced")),
	}
	for i := range transfers {
		transfers[i].Cookie, transfers[i].Offset = l.cookie, offset
	}
	return transfers
}

// fillWithNoise gives different bytes for different seeds, with a period that is no power of two.
func fillWithNoise(b []byte, seed int) []byte {
	period := noise[seed*13%rds.MaxDatagram:][:1_000_003]
	for rest := b; len(rest) > 0; {
		rest = rest[copy(rest, period):]
	}
	return b
}

func noisy(size, seed int) []byte { return fillWithNoise(make([]byte, size), 1+seed) }

func length(segments [][]byte) (n int) {
	for _, s := range segments {
		n += len(s)
	}
	return n
}

func difference(what string, got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%s differs from byte %d of %d: got %.8x, want %.8x", what, at, len(want), got[at:], want[at:])
}

func wantStatus(t *testing.T, got rds.Completion, token uint64, status rds.Status) {
	t.Helper()
	if got.Token != token || got.Status != status || (got.Err == nil) != (status == rds.StatusSuccess) {
		t.Fatalf("got %+v, want token %d with status %v", got, token, status)
	}
}

func wantTransferError(t *testing.T, err error) rds.Completion {
	t.Helper()
	failure, ok := errors.AsType[*rds.TransferError](err)
	if !ok {
		t.Fatalf("got error %v, want a TransferError", err)
	}
	return failure.Completion
}

func underRace() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
