package rds_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
)

// notifying returns x with a way to be told of it.
func notifying(x rds.Transfer, notify rds.Notify, token uint64) rds.Transfer {
	x.Notify, x.Token = notify, token
	return x
}

func TestEachNotifyModeReportsAnOutcomeOnce(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		const goodToken, badToken = 1<<63 + 1, 1<<63 + 2
		l := r.borrow(Offer{Size: 8})
		for i, good := range l.everyOp(0) {
			bad := l.everyOp(8)[i]
			for _, notify := range []rds.Notify{rds.NotifyNone, rds.NotifyFailures, rds.NotifyAll} {
				must(t, errors.Join(r.post(notifying(good, notify, goodToken)), r.post(notifying(bad, notify, badToken))))
				r.wantACKs(goodToken)
				var failure rds.Completion
				if err := r.flush(); notify == rds.NotifyNone {
					wantError(t, err, rds.ErrOutOfRange)
					failure = wantTransferError(t, err)
				} else {
					must(t, err)
					done := make([]rds.Completion, 3)
					done = done[:r.c.PollCompletions(done)] // Flush has waited for them
					if notify == rds.NotifyAll && len(done) > 0 {
						wantStatus(t, done[0], goodToken, rds.StatusSuccess)
						done = done[1:]
					}
					if len(done) != 1 {
						t.Fatalf("mode %v: got %+v, want one failure", notify, done)
					}
					failure = done[0]
				}
				wantStatus(t, failure, badToken, rds.StatusRemoteError)
				if wantError(t, failure.Err, rds.ErrOutOfRange); failure.Dst != r.owner.addr {
					t.Fatalf("got %+v, want the owner's address", failure)
				}
				must(t, r.flush())
				r.wantNoCompletion()
			}
		}
	})
}

// Such a Write rings no doorbell, and its ACK never comes to wake the owner's reader.
func TestARefusedPostedWriteIsReportedWithNoFurtherCall(t *testing.T) {
	heap := slices.DeleteFunc(slices.Clone(directTransports), func(tr transport) bool { return tr.alloc })
	refuse := func(ctx context.Context, r *rig, l *loan, token uint64) {
		must(r.t, r.post(notifying(l.write(1, noise[:l.Size]), rds.NotifyFailures, token)))
		done, err := awaitCompletions(ctx, r.c, 1)
		must(r.t, err)
		wantStatus(r.t, done[0], token, rds.StatusRemoteError)
		wantError(r.t, done[0].Err, rds.ErrOutOfRange)
	}
	t.Run("the owner reads", func(t *testing.T) {
		t.Parallel()
		onTransports(t, heap, func(t *testing.T, r *rig) {
			l, ctx := r.borrow(Offer{Size: 8}), within(t, patience)
			read := background(t, func() error { return r.owner.call("Receive", Run{r.c.LocalAddrPort(), 100, 1}, nil) })
			for token := range uint64(200) { // too many to leave each to the sender's timer
				refuse(ctx, r, l, token)
			}
			must(t, sized(100).send(r.c, r.owner.addr, 0, 1))
			read()
		})
	})
	t.Run("the owner never reads", func(t *testing.T) {
		t.Parallel()
		onTransports(t, heap[1:], func(t *testing.T, r *rig) {
			l := r.borrow(Offer{Size: 8})
			refuse(within(t, patience), r, l, 7)
			r.wantACKs()
			r.wantMemory(l)
		})
	})
}

func TestCloseWaitsForTransfersAndReturnsAFailure(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l, got := r.borrow(Offer{Size: 3 << 20}), make([]byte, 3<<20)
		must(t, errors.Join(r.post(notifying(l.add(1, 1), rds.NotifyNone, 7)), r.post(l.read(0, got))))
		err := r.c.Close()
		wantError(t, err, rds.ErrMisaligned)
		wantStatus(t, wantTransferError(t, err), 7, rds.StatusRemoteError)
		must(t, difference("what was read", got, l.memory[l.start():][:l.Size]))
	})
}

func TestCompletionsKeepTheirOrderWhenSmallTransfersFollowLargeOnes(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		large, small := r.borrow(Offer{Size: 2 << 20}), r.borrow(Offer{Size: 8})
		var transfers []rds.Transfer
		for range 4 {
			unfenced := large.read(0, make([]byte, large.Size))
			unfenced.Fence = false
			transfers = append(transfers, unfenced, small.write(0, noise[:8]), small.add(8, 1), small.add(0, 1))
		}
		r.run([]*loan{large, small}, transfers...)
	})
}

func TestAnUnreachableDestinationHoldsUpNoOthersCompletions(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: 8})
		stuck := notifying(l.read(0, make([]byte, 8)), rds.NotifyAll, 99)
		must(t, r.c.RDMA(&stuck, nil, netip.AddrPortFrom(r.owner.addr.Addr(), 4001)))
		r.check(l, l.everyOp(0)...)
	})
}

func TestAWaitForCompletionsEndsWithItsContextOrTheSocket(t *testing.T) {
	c, done := path{from: newHost()}.sender(t), make([]rds.Completion, 1)
	_, err := c.WaitCompletions(within(t, 10*time.Millisecond), done)
	wantError(t, err, context.DeadlineExceeded)
	time.AfterFunc(10*time.Millisecond, func() { abort(c) })
	for range 2 {
		_, err = c.WaitCompletions(within(t, patience), done)
		wantError(t, err, net.ErrClosed)
	}
	wantError(t, c.RDMA(&rds.Transfer{Op: rds.OpFetchAdd, Cookie: 1}, nil, c.LocalAddrPort()), net.ErrClosed)
}

func TestUnreadCompletionsAreLimited(t *testing.T) {
	const limit = 65_536
	onTransports(t, []transport{directTransports[0], tcpTransports[0]}, func(t *testing.T, r *rig) {
		x := r.borrow(Offer{Size: 8, Blank: true}).add(0, 1)
		x.Silent = true
		for i := range uint64(limit) {
			must(t, r.post(notifying(x, rds.NotifyAll, i)))
		}
		wantError(t, r.post(notifying(x, rds.NotifyAll, limit)), syscall.ENOSPC)
		must(t, r.flush())
		wantError(t, r.post(notifying(x, rds.NotifyAll, limit)), syscall.ENOSPC)
		r.completions(1)
		must(t, r.post(notifying(x, rds.NotifyAll, limit)))
		for i, done := range r.completions(limit) {
			if want := uint64(i + 1); done.Token != want || done.Old != want || done.Err != nil {
				t.Fatalf("completion %d is %+v", want, done)
			}
		}
	})
}

func TestBadTransfersAreRefusedAtOnceAndSendNothing(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l, word := r.borrow(Offer{Size: 2 << 20}), [][]byte{make([]byte, 8)}
		tooMany := newDice(0).split(noise[:2000], rds.MaxSegments+1)
		for what, test := range map[string]struct {
			x    rds.Transfer
			ack  []byte
			want syscall.Errno
		}{
			"no operation":            {rds.Transfer{Local: word}, nil, syscall.EINVAL},
			"an unknown operation":    {rds.Transfer{Op: 99, Local: word}, nil, syscall.EINVAL},
			"an unknown notification": {rds.Transfer{Op: rds.OpWrite, Local: word, Notify: 9}, nil, syscall.EINVAL},
			"a Write of no segments":  {l.write(0), nil, syscall.EINVAL},
			"a Read of no segments":   {l.read(0), nil, syscall.EINVAL},
			"too many segments":       {l.write(0, tooMany...), nil, syscall.EINVAL},
			"a short old value":       {rds.Transfer{Op: rds.OpFetchAdd, Add: 1, Local: [][]byte{make([]byte, 7)}}, nil, syscall.EINVAL},
			"a long old value":        {rds.Transfer{Op: rds.OpFetchAdd, Add: 1, Local: [][]byte{make([]byte, 9)}}, nil, syscall.EINVAL},
			"a silent ACK":            {rds.Transfer{Op: rds.OpWrite, Local: word, Silent: true}, []byte{1}, syscall.EINVAL},
			"too long an ACK":         {l.write(0, word...), noise[:rds.MaxDatagram+1], syscall.EMSGSIZE},
			"more than any region":    {l.read(0, slices.Repeat([][]byte{make([]byte, 2<<20+1)}, rds.MaxSegments)...), nil, syscall.EMSGSIZE},
			"too long not to wait":    {rds.Transfer{Op: rds.OpWrite, Local: [][]byte{noise[:rds.MaxDatagram+1]}, DontWait: true}, nil, syscall.EMSGSIZE},
		} {
			test.x.Cookie, test.x.Notify = l.cookie, max(test.x.Notify, rds.NotifyAll)
			if err := r.c.RDMA(&test.x, test.ack, r.owner.addr); !errors.Is(err, test.want) {
				t.Errorf("%s: got %v, want %v", what, err, test.want)
			}
		}
		good := l.add(0, 1)
		wantError(t, r.c.RDMA(nil, nil, r.owner.addr), syscall.EINVAL)
		wantError(t, r.c.RDMA(&good, nil, netip.AddrPort{}), syscall.EINVAL)
		wantError(t, r.c.RDMA(&good, nil, netip.AddrPortFrom(r.owner.addr.Addr(), 0)), syscall.EINVAL)
		must(t, r.flush())
		r.wantNoCompletion()
		r.check(l, good)
	})
}

func TestStatusesHaveLinuxsValuesAndTheirOwnNames(t *testing.T) {
	names := map[string]bool{"": true}
	for value, status := range []rds.Status{rds.StatusSuccess, rds.StatusRemoteError, rds.StatusCanceled, rds.StatusDropped, 4} {
		if int(status) != value || names[status.String()] {
			t.Errorf("status %d is %d, named %q", value, status, status)
		}
		names[status.String()] = true
	}
}

func TestCloseReportsARefusalWhoseCompletionIsUnread(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		must(t, r.post(rds.Transfer{Op: rds.OpWrite, Cookie: 1, Local: [][]byte{{1}}, Notify: rds.NotifyFailures}))
		wantError(t, r.c.Close(), rds.ErrBadCookie)
	})
}

func TestAMaskNeedsAMaskedOp(t *testing.T) {
	c := listen(t, rds.Config{}, anyPort(newHost()))
	for _, x := range []rds.Transfer{{Op: rds.OpFetchAdd, NoCarry: 1}, {Op: rds.OpCompareSwap, SwapMask: 1}} {
		wantError(t, c.RDMA(&x, nil, c.LocalAddrPort()), syscall.EINVAL)
	}
}
