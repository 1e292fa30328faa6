//go:build interop

package interop

import (
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// A meeting is Weft and the kernel's rds_tcp, on addresses that have never met.
type meeting struct {
	*lab.Lab
	weft, linux *rdsagent.Agent
}

func meet(t *testing.T, order lab.Order) *meeting {
	t.Helper()
	l := lab.Linux(t)
	l.Guest.Run(t, "peer", "rds")
	hostIP, guestIP := l.FreshAddrs(t, order)
	return &meeting{
		Lab:   l,
		weft:  rdsagent.Start(t, l.Host, rdsagent.Weft, hostIP),
		linux: rdsagent.Start(t, l.Guest, rdsagent.Linux, guestIP),
	}
}

// sides returns the two agents, the one with the given stack first.
func (m *meeting) sides(first rdsagent.Stack) (a, b *rdsagent.Agent) {
	if first == rdsagent.Weft {
		return m.weft, m.linux
	}
	return m.linux, m.weft
}

// eachWay runs test with every order of addresses and each stack as the first
// to speak. Subtests are named for Weft's address: IPv4-lower/linux-first.
func eachWay(t *testing.T, test func(t *testing.T, m *meeting, first rdsagent.Stack)) {
	for _, order := range lab.Orders {
		for _, first := range []rdsagent.Stack{rdsagent.Weft, rdsagent.Linux} {
			t.Run(order.String()+"/"+string(first)+"-first", func(t *testing.T) {
				test(t, meet(t, order), first)
			})
		}
	}
}

func TestKernelPing(t *testing.T) { eachWay(t, pingKernel) }

func pingKernel(_ *testing.T, m *meeting, first rdsagent.Stack) {
	a, b := m.sides(first)
	sa, sb := a.Bind(4000, rdsagent.Options{}), b.Bind(5000, rdsagent.Options{})
	for range 5 {
		sa.Ping(b.IP).Wait()
		sb.Ping(a.IP).Wait()
	}
}

func TestKernelDatagrams(t *testing.T) { eachWay(t, sendEverySize) }

func sendEverySize(t *testing.T, m *meeting, first rdsagent.Stack) {
	// Around the header's length, a TCP segment, a page, a congestion map and the limit.
	sizes := []int{0, 1, 47, 48, 49, 1400, 4095, 4096, 4097, 8192, 0, 65536, rds.MaxDatagram - 1, rds.MaxDatagram, 0, 8}
	a, b := m.sides(first)
	sa, sb := a.Bind(4000, rdsagent.Options{}), b.Bind(5000, rdsagent.Options{})
	stream := rdsagent.Stream{Count: len(sizes), Sizes: sizes}
	transfer(t, sa, sb, stream)
	transfer(t, sb, sa, stream.Next(len(sizes)))
}

// With the higher address the kernel asks once to be dialled, then waits. It
// sometimes resets that very call, so one attempt is not enough.
func TestKernelKnockOutlastsFailedDials(t *testing.T) {
	const failures = 5
	m := meet(t, lab.Order{HostLower: true})
	weft, linux := m.weft.Bind(4000, rdsagent.Options{}), m.linux.Bind(5000, rdsagent.Options{})
	_, server := connection(m.weft.IP, m.linux.IP)
	refused := m.Host.Refuse(t, server, failures)
	transfer(t, linux, weft, rdsagent.Stream{Count: 1, Sizes: mixedSizes})
	if n := refused(); n != failures {
		t.Errorf("%d dials were refused, want %d", n, failures)
	}
}

func TestKernelCongestion(t *testing.T) { eachWay(t, congestAndClear) }

func congestAndClear(t *testing.T, m *meeting, first rdsagent.Stack) {
	// The two receivers share a byte of the congestion map, and the slow
	// one's group needs the upper half of the monitor's mask.
	const slowPort, slowGroup = 5037, uint64(1) << 45
	a, b := m.sides(first)
	sender := a.Bind(4000, rdsagent.Options{})
	slow := b.Bind(slowPort, rdsagent.Options{ReceiveBuffer: 64 << 10})
	other := b.Bind(slowPort+1, rdsagent.Options{})

	sent := rdsagent.Stream{Sizes: []int{4096}}
	for range 2 { // the second round shows that the monitor can be armed again
		sent = sent.Next(sender.Congest(slow, sent.Next(50_000)).Wait().Count)
		// Not transfer, whose Flush would wait for the congested port too.
		aside := rdsagent.Stream{Count: 100, Sizes: mixedSizes}
		sender.Send(other, aside).Wait()
		other.Receive(sender, aside).Wait()
		if n := sender.Congest(slow, sent.Next(1)).Wait().Count; n != 0 {
			t.Fatalf("a congested port accepted %d datagrams", n)
		}
		// Linux's monitor fires on any map that arrives, so only Weft's has to stay quiet.
		if first == rdsagent.Weft {
			if groups := sender.WaitCleared(100 * time.Millisecond).Wait().Groups; groups != 0 {
				t.Fatalf("the monitor reported %#x while the port was congested", groups)
			}
		}

		slow.Receive(sender, sent).Wait()
		if groups := sender.WaitCleared(lab.Patience / 2).Wait().Groups; groups != slowGroup {
			t.Fatalf("the monitor reported %#x, want %#x", groups, slowGroup)
		}
		// Blocking writes ride out whatever congestion they cause.
		sent = sent.Next(100)
		transfer(t, sender, slow, sent)
		settle(t, sender, slow)
	}
}

// settle returns once from has seen every congestion map that to has sent.
func settle(t *testing.T, from, to *rdsagent.Socket) {
	t.Helper()
	transfer(t, to, from, rdsagent.Stream{Count: 1, Sizes: mixedSizes})
}

func TestKernelResets(t *testing.T) {
	for _, order := range lab.Orders {
		t.Run(order.String(), func(t *testing.T) { streamAcrossResets(t, meet(t, order), 20_000) })
	}
}

// streamAcrossResets sends total datagrams each way.
func streamAcrossResets(t *testing.T, m *meeting, total int) {
	const (
		batch = 1000
		lead  = 2 // batches by which the senders stay ahead of the receivers
	)
	m.Host.Throttle(t, 8)
	m.Guest.Throttle(t, 8)
	weft, linux := m.weft.Bind(4000, rdsagent.Options{}), m.linux.Bind(5000, rdsagent.Options{})
	stream := rdsagent.Stream{Count: total, Sizes: mixedSizes}
	send := func(part rdsagent.Stream) {
		t.Helper()
		toLinux := weft.Send(linux, part)
		linux.Send(weft, part).Wait()
		toLinux.Wait()
	}
	receive := func(part rdsagent.Stream) {
		t.Helper()
		fromLinux := weft.Receive(linux, part)
		linux.Receive(weft, part).Wait()
		fromLinux.Wait()
	}

	// Each batch but the first few is cut by a reset, at each end in turn.
	client, server := connection(m.weft.IP, m.linux.IP)
	send(stream.Part(0, lead*batch))
	resets, inFlight := 0, 0
	for i := lead * batch; i < total; i, resets = i+batch, resets+1 {
		end := []*lab.Host{m.Host, m.Guest}[resets%2]
		receive(stream.Part(i-lead*batch, batch))
		send(stream.Part(i, batch/2))
		lab.Await(t, "the connection to carry datagrams", func() bool {
			return busy(m.Host.TCPConns(t, client, server), 64<<10)
		})
		// Whether the others catch data in flight is up to chance. These
		// are sure to: the end that is reset has heard no ACK for a while.
		deaf := resets%9 == 4
		heal := func() {}
		if deaf {
			heal = lab.Partition(t, end)
		}
		send(stream.Part(i+batch/2, batch/2))
		if deaf {
			lab.Await(t, "unacknowledged data", func() bool { return unacked(end.TCPConns(t, client, server)) })
		}
		hit := end.ResetTCP(t, client, server)
		if !busy(hit, 64<<10) {
			t.Fatalf("reset %d, by `ss --kill` on %v, hit %+v; want the connection in use", resets, end, hit)
		}
		if unacked(hit) {
			inFlight++
		}
		heal()
	}
	receive(stream.Part(total-lead*batch, lead*batch))
	// A duplicate of the tail would arrive ahead of these.
	transfer(t, weft, linux, stream.Next(1))
	transfer(t, linux, weft, stream.Next(1))
	t.Logf("%d resets, %d of them at an end with unacknowledged data", resets, inFlight)
}

// The kernel remembers the old Weft's sequence numbers, path count and
// congestion map, and has no way to learn of a restart.
func TestKernelSurvivesWeftRestart(t *testing.T) {
	eachWay(t, func(t *testing.T, m *meeting, first rdsagent.Stack) {
		linux := m.linux.Bind(5000, rdsagent.Options{})
		stream := rdsagent.Stream{Sizes: mixedSizes}
		live := func() *rdsagent.Socket {
			t.Helper()
			weft := m.weft.Bind(4000, rdsagent.Options{})
			stream = stream.Next(200)
			if first == rdsagent.Weft {
				transfer(t, weft, linux, stream)
			}
			transfer(t, linux, weft, stream)
			// Weft speaks last, which acknowledges all that the kernel sent:
			// anything else it would rightly send again to the successor.
			stream = stream.Next(200)
			transfer(t, weft, linux, stream)
			return weft
		}
		restart := func() {
			t.Helper()
			m.weft.Kill()
			// With the higher address the kernel dials only if a send finds
			// the connection down, so it must have noticed before it sends.
			client, server := connection(m.weft.IP, m.linux.IP)
			lab.Await(t, "the kernel to drop its connection", func() bool {
				return len(m.Guest.TCPConns(t, client, server)) == 0
			})
			m.weft = rdsagent.Start(t, m.Host, rdsagent.Weft, m.weft.IP)
		}

		live().Close().Wait()
		restart() // after an orderly close
		live()
		restart() // after a crash
		live()
	})
}
