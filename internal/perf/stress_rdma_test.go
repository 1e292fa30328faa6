package perf

import (
	"context"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

func overEachTransport(t *testing.T, test func(*testing.T, StressConfig)) {
	t.Parallel()
	for name, socket := range map[string]rds.Config{"shm": {}, "ring": {DisableDirectCopy: true}, "tcp": {DisableSharedMemory: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, StressConfig{Timeout: time.Minute, Socket: socket})
		})
	}
}

// runBriefly stops a run once every slot of every lane has been reused many times.
func runBriefly(t *testing.T, run *Stress) (*StressResult, error) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		defer stop()
		for _, task := range run.tasks {
			for behind := true; behind && sleep(ctx, time.Millisecond); {
				_, behind = task.findLane(func(l *lane) bool { return l.rdma.requestsSent < 20 })
			}
		}
	}()
	return run.Run(ctx, func(*StressSample) {})
}

func TestBothEndsCountTheSameTransfers(t *testing.T) {
	overEachTransport(t, func(t *testing.T, cfg StressConfig) {
		for name, rdma := range map[string]stress.RDMAOptions{
			"one byte":        {Size: 1, Segments: 1, Fence: true},
			"over a datagram": {Size: 2*rds.MaxDatagram + 1, Segments: 1, Fence: true},
			"odd segments":    {Size: 333, Segments: 7, Alignment: 4095, Fence: true, KeyOMeter: true},
			"no fence":        {Size: 8192, Segments: 1, GetMR: true},
			"use once":        {Size: 8192, Segments: 1, Fence: true, UseOnce: true},
			"cached":          {Size: 8192, Segments: 1, Fence: true, GetMR: true, CacheMRs: true, KeyOMeter: true},
			"reads":           {Size: 8192, Segments: 2, Mode: stress.ReadsOnly, UseOnce: true},
			"writes":          {Size: 8192, Segments: 2, Mode: stress.WritesOnly},
		} {
			t.Run(name, func(t *testing.T) {
				o, passive := startPassive(t, cfg)
				o.Tasks, o.Depth, o.RDMA, o.OneWay = 2, 3, rdma, rdma.Mode != stress.ReadsAndWrites
				if rdma.Size > rds.MaxDatagram {
					o.Tasks = 1
				}
				result := must(runBriefly(t, must(DialStress(t.Context(), o, cfg))(t)))(t)
				end := <-passive
				ours, theirs := result.RDMA, must(end.result, end.err)(t).RDMA
				if ours.In != theirs.Out || ours.Out != theirs.In || ours.In+ours.Out != result.Checked {
					t.Errorf("%+v here and %+v there, for %d requests", ours, theirs, result.Checked)
				}
				if (ours.In == 0) != (rdma.Mode == stress.ReadsOnly) || (ours.Out == 0) != (rdma.Mode == stress.WritesOnly) {
					t.Errorf("%+v in mode %d", ours, rdma.Mode)
				}
				cookies, wantCookies := ours.Cookies+theirs.Cookies, result.Checked
				if rdma.CacheMRs {
					cookies, wantCookies = ours.Cookies, 2*2*3
				}
				if cookies != wantCookies || ours.Reissued != 0 {
					t.Errorf("%d cookies with %d reissued, want %d", cookies, ours.Reissued, wantCookies)
				}
			})
		}
	})
}

// A faultyEnd is an active Weft end whose one socket the test drives.
type faultyEnd struct {
	*testing.T
	*Stress
	conn *rds.Conn
	peer netip.AddrPort
	buf  []byte // for the transfers
	seq  uint32
}

func (f *faultyEnd) next(op stress.Op, rdma stress.RDMA, size uint32) []byte {
	f.seq++
	return datagram(stress.Header{Seq: f.seq - 1, From: f.conn.LocalAddrPort(), To: f.peer, Op: op, RDMA: rdma}, int(size))
}

func (f *faultyEnd) request(op stress.RDMAOp) []byte {
	return f.next(stress.OpRequest, stress.RDMA{Op: op, Seed: 5, Size: uint32(len(f.buf)), Segments: 1}, f.Options.RequestSize)
}

// awaitWriteRequest provokes the peer's first request, and returns its fields and its ack.
func (f *faultyEnd) awaitWriteRequest() (stress.RDMA, []byte) {
	must(f.conn.WriteRegion(f.request(stress.RDMAWrite), f.peer, make([]byte, len(f.buf)), 0))(f.T)
	for header := make([]byte, f.Options.RequestSize); ; {
		_, _, cookie, err := f.conn.ReadCookie(header)
		if must(cookie, err)(f.T) != 0 {
			rdma := stress.PeekRDMA(header)
			rdma.Cookie = uint64(cookie)
			return rdma, f.next(stress.OpAck, rdma, f.Options.AckSize)
		}
	}
}

func (f *faultyEnd) write(rdma stress.RDMA, ack []byte) {
	if err := f.conn.RDMA(&rds.Transfer{Op: rds.OpWrite, Cookie: rds.Cookie(rdma.Cookie), Local: [][]byte{f.buf}}, ack, f.peer); err != nil {
		f.Fatal(err)
	}
}

func TestVerificationCatchesAFaultyPeer(t *testing.T) {
	overEachTransport(t, func(t *testing.T, cfg StressConfig) {
		for _, tc := range []struct {
			verdict string
			mode    stress.Mode
			act     func(*faultyEnd)
		}{
			{"corrupted RDMA Read: 1 of 5001 bytes are wrong, the first at offset 5000", stress.ReadsOnly, func(f *faultyEnd) {
				stress.Fill(f.buf, 5)
				f.buf[5000]++
				must(f.conn.WriteRegion(f.request(stress.RDMARead), f.peer, f.buf, 0))(f.T)
			}},
			{"corrupted RDMA Write: 1 of 5001 bytes are wrong, the first at offset 77", stress.WritesOnly, func(f *faultyEnd) {
				rdma, ack := f.awaitWriteRequest()
				stress.Fill(f.buf, rdma.Seed)
				f.buf[77]++
				f.write(rdma, ack)
			}},
			{"corrupted RDMA Write", stress.WritesOnly, func(f *faultyEnd) { // an ack ahead of its data
				_, ack := f.awaitWriteRequest()
				must(f.conn.WriteToAddrPort(ack, f.peer))(f.T)
			}},
			{"without its cookie", stress.ReadsOnly, func(f *faultyEnd) {
				must(f.conn.WriteToAddrPort(f.request(stress.RDMARead), f.peer))(f.T)
			}},
			{"corrupted header", stress.ReadsOnly, func(f *faultyEnd) {
				must(f.conn.WriteRegion(f.request(stress.RDMAWrite), f.peer, f.buf, 0))(f.T)
			}},
			{rds.ErrOutOfRange.Error(), stress.ReadsOnly, func(f *faultyEnd) {
				must(f.conn.WriteRegion(f.request(stress.RDMARead), f.peer, f.buf[1:], 0))(f.T)
			}},
		} {
			o, passive := startPassive(t, cfg)
			o.RDMA.Size, o.RDMA.Mode = 5001, tc.mode
			run := must(DialStress(t.Context(), o, cfg))(t)
			tc.act(&faultyEnd{T: t, Stress: run, conn: run.tasks[0].conn, peer: taskAddr(o.Passive, o, 0), buf: make([]byte, o.RDMA.Size)})
			wantError(t, (<-passive).err, tc.verdict)
			run.discard()
		}
	})
}

func TestActiveEndRefusesRDMATowardOracle(t *testing.T) {
	t.Parallel()
	listener := must(net.Listen("tcp", netip.AddrPortFrom(randomLoopback(), 0).String()))(t)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			proposal := make([]byte, stress.OptionsLen(0, stress.IPv4)+1)
			_, _ = io.ReadFull(conn, proposal)
			_, _ = conn.Write(proposal[len(proposal)-1:]) // Oracle's passive end echoes the greeting
		}
	}()
	addr := tcpAddrPort(listener.Addr())
	_, err := DialStress(t.Context(), stress.Options{
		Passive: addr.Addr(), Port: addr.Port(), Active: randomLoopback(),
		Tasks: 1, Depth: 1, RequestSize: 100, AckSize: 100, RDMA: stress.RDMAOptions{Size: 4096, Segments: 1},
	}, patient)
	wantError(t, err, "has no RDMA over TCP")
}

func TestBuffersAreAlignedAndApart(t *testing.T) {
	for _, alignment := range []uint32{0, 1, pageSize - 1, pageSize} {
		o := stress.RDMAOptions{Size: 2048, Segments: 2, Alignment: alignment}
		memory := must(rds.Alloc(2 * 3 * int(bufferStride(o))))(t)
		r, end := newRDMALane(o, 0, memory), uintptr(0)
		for _, buf := range [][]byte{r.ours[0].buf, r.ours[1].buf, r.ours[2].buf, r.theirs[0].buf, r.theirs[1].buf, r.theirs[2].buf} {
			start := region.Address(buf)
			if start < end || start%pageSize != uintptr(alignment%pageSize) || len(buf) != 4096 {
				t.Errorf("alignment %d: %d bytes at %#x, after a buffer that ends at %#x", alignment, len(buf), start, end)
			}
			end = start + uintptr(len(buf))
		}
		_ = rds.Free(memory)
	}
}

func TestKeyOMeterRemembersTheLatestCookies(t *testing.T) {
	m := newKeyOMeter(2)
	for i, step := range []struct {
		cookie   rds.Cookie
		reissued bool
	}{{1, false}, {2, false}, {1, true}, {3, false}, {1, true}, {2, false}} {
		if got := m.record(step.cookie); got != step.reissued || len(m.counts) > 2 {
			t.Errorf("step %d: reissued is %v, with %d cookies kept", i, got, len(m.counts))
		}
	}
}
