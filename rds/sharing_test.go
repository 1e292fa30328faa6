package rds_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/rds"
)

func anyPort(host netip.Addr) netip.AddrPort { return netip.AddrPortFrom(host, 0) }

func nodeIn(process inspect.RDS, host netip.Addr) inspect.Node {
	for _, n := range process.Nodes {
		if n.Addr == host {
			return n
		}
	}
	return inspect.Node{}
}

func ownNode(host netip.Addr) inspect.Node { return nodeIn(describeSelf(), host) }

// established counts the kernel's TCP connections from one address to another.
func established(t *testing.T, local, remote netip.Addr) (count int) {
	table, err := os.ReadFile("/proc/net/tcp")
	must(t, err)
	hex := func(a netip.Addr) string { return fmt.Sprintf("%08X:", binary.NativeEndian.Uint32(a.AsSlice())) }
	seen := map[string]bool{} // the table changes while it is read, so a line may come twice
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); strings.HasPrefix(f[1], hex(local)) && strings.HasPrefix(f[2], hex(remote)) && f[3] == "01" {
			seen[f[1]+f[2]] = true
		}
	}
	return len(seen)
}

// theHost waits until one of the puppets hosts the address, and checks that no second one does.
func theHost(t *testing.T, puppets []*puppet, addr netip.Addr) *puppet {
	t.Helper()
	var hosts []*puppet
	eventually(t, "a process hosts the node", func() bool {
		hosts = slices.DeleteFunc(slices.Clone(puppets), func(p *puppet) bool { return p.addr.Addr() != addr || !p.hosts(t) })
		return len(hosts) > 0
	})
	if len(hosts) > 1 {
		t.Fatalf("%d processes host %v", len(hosts), addr)
	}
	return hosts[0]
}

func TestProcessesThatStartAtOnceShareOneConnection(t *testing.T) {
	const processes = 8
	onEachTCPPath(t, func(t *testing.T, p path) {
		far := p.receiver(t)
		var puppets []*puppet
		for range processes {
			puppets = append(puppets, unboundPuppet(t))
			must(t, puppets[len(puppets)-1].call("Rounds", 0, nil)) // it is running
		}
		var waits []func()
		for _, each := range puppets {
			waits = append(waits, background(t, func() error {
				err := each.bind(anyPort(p.from), p.config)
				if err == nil {
					err = each.call("Send", Run{far.LocalAddrPort(), 1, 1}, nil)
				}
				return err
			}))
		}
		for _, wait := range waits {
			wait()
		}
		heard := map[netip.AddrPort]bool{}
		for range processes {
			_, from, err := far.ReadFromAddrPort(make([]byte, 1))
			must(t, err)
			heard[from] = true
		}
		for _, each := range puppets {
			if each.exchange(t, far); !heard[each.addr] {
				t.Errorf("%v was not heard", each.addr)
			}
		}
		host := theHost(t, puppets, p.from)
		if guests := nodeIn(ask[inspect.RDS](t, host, "Describe", 0), p.from).Guests; guests != processes-1 {
			t.Errorf("the host has %d guests, want %d", guests, processes-1)
		}
		eventually(t, "the kernel shows one connection", func() bool { return established(t, p.from, p.to) == 1 })
		if c := connection(p.to, p.from); c.Connects != 1 {
			t.Errorf("want one connection, got %+v", c)
		}
	})
}

func TestAnAttachedProcessPingsAndShowsTheHostsConnection(t *testing.T) {
	onAttachedPath(t, func(t *testing.T, p path) {
		a := p.sender(t)
		for _, host := range []netip.Addr{p.to, p.from} {
			if rtt, err := a.Ping(within(t, patience), host); err != nil || rtt <= 0 {
				t.Fatalf("pinging %v: %v, %v", host, rtt, err)
			}
		}
		_, err := a.Ping(within(t, 30*time.Millisecond), newHost())
		wantError(t, err, context.DeadlineExceeded)
		exchange(t, a, p.receiver(t))
		if n, c := ownNode(p.from), connection(p.from, p.to); n.Role != "attached" || !c.Relayed || c.Peer != p.to || c.State != "up" {
			t.Errorf("got %+v and %+v", n, c)
		}
	})
}

func TestTrafficBetweenSurvivorsOutlivesEveryHost(t *testing.T) {
	for name, end := range map[string]func(*puppet, *testing.T){"exits": (*puppet).exit, "killed": func(p *puppet, _ *testing.T) { p.kill() }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hosts := [2]netip.Addr{newHost(), newHost()}
			var alive []*puppet
			var bouts []*bout
			for round := range 6 {
				for len(bouts) < 3 {
					a, b := startPuppet(t, anyPort(hosts[0]), overTCP), startPuppet(t, anyPort(hosts[1]), overTCP)
					alive, bouts = append(alive, a, b), append(bouts, startBout(a, b))
				}
				for _, b := range bouts {
					b.advance(t)
				}
				victims := []*puppet{theHost(t, alive, hosts[round%2])}
				if round%3 == 2 {
					victims = append(victims, theHost(t, alive, hosts[1-round%2]))
				}
				for _, victim := range victims {
					end(victim, t)
					alive = slices.DeleteFunc(alive, func(p *puppet) bool { return p == victim })
					bouts = slices.DeleteFunc(bouts, func(b *bout) bool { return slices.Contains(b.ends[:], victim) })
				}
			}
			for _, b := range bouts {
				b.advance(t)
				b.finish(t)
			}
		})
	}
}

func TestAStandaloneNodeTakesOverAndHandsBack(t *testing.T) {
	t.Parallel()
	onEachTCPPath(t, func(t *testing.T, p path) {
		near := startPuppet(t, anyPort(p.from), p.config)
		b := startBout(near, localPuppet(t, anyPort(p.to), p.config))
		for round := range 2 {
			b.advance(t)
			var leave func()
			if round%2 == 0 {
				leave = startNode(t, p.from, p.config).kill
				_, err := p.config.ListenNode(p.from.String())
				wantError(t, err, rds.ErrNodeTaken)
			} else {
				node, err := p.config.ListenNode(p.from.String())
				must(t, err)
				leave = func() { must(t, node.Close()) }
			}
			if b.advance(t); near.hosts(t) {
				t.Fatal("the first process still hosts the node")
			}
			leave()
			theHost(t, []*puppet{near}, p.from)
		}
		b.advance(t)
		b.finish(t)
	})
}

func TestAKilledAttachedProcessIsReportedAndItsSuccessorWorks(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		p.config.Timeout = time.Hour // the host knows at once
		a, host, addr := p.sender(t), startPuppet(t, anyPort(p.to), p.config), netip.AddrPortFrom(p.to, 4000)
		for range 3 {
			guest := startPuppet(t, addr, p.config)
			guest.exchange(t, a)
			must(t, a.Flush(within(t, patience)))
			guest.stop(t)
			must(t, sized(100).send(a, addr, 0, 3))
			host.exchange(t, a)
			guest.kill()
			if report := wantReport(t, a.Flush(within(t, patience))); report.InDoubt != 3 || report.NotDelivered != 0 {
				t.Fatal(report)
			}
		}
		if c := connection(p.from, p.to); c.Connects != 1 {
			t.Errorf("the connection suffered: %+v", c)
		}
	})
}

func TestAStoppedAttachedProcessHoldsUpOnlyItselfAndCostsItsHostLittle(t *testing.T) {
	t.Parallel()
	const senders, each, size = 40, 16, 256 << 10 // 160 MiB
	p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true, Timeout: time.Second}}
	host := startPuppet(t, anyPort(p.to), p.config)
	stopped, neighbour := startPuppet(t, anyPort(p.to), p.config), startPuppet(t, anyPort(p.to), p.config)
	var flooders []*rds.Conn
	for i := range senders {
		flooders = append(flooders, listen(t, p.config, anyPort([]netip.Addr{p.from, newHost()}[i%2])))
		if i%4 != 0 { // the others start their flows while it is stopped
			stopped.exchange(t, flooders[i])
		}
	}
	before := resident(t, host.Process.Pid, "VmRSS")
	stopped.stop(t)
	for _, c := range flooders {
		defer background(t, func() error { return sized(size).send(c, stopped.addr, 0, each) })()
	}
	defer stopped.kill() // which ends the senders, if the test fails
	for a, until := p.sender(t), time.Now().Add(p.config.Timeout*3/2); time.Now().Before(until); time.Sleep(20 * time.Millisecond) {
		host.exchange(t, a)
		neighbour.exchange(t, a)
	}
	if grown := resident(t, host.Process.Pid, "VmHWM") - before; grown > 80<<10 && !underRace() {
		t.Errorf("the host grew by %d KiB", grown)
	}
	must(t, stopped.Process.Signal(syscall.SIGCONT))
	must(t, stopped.call("ReceiveFromAll", Run{Size: size, Count: senders * each}, nil))
	for _, c := range flooders {
		must(t, c.Flush(within(t, patience)))
	}
}

// ReceiveFromAll reads Count datagrams in all, of which each sender's must be in order.
func (p *puppeteer) ReceiveFromAll(r Run, _ *int) error {
	next, got, want := map[netip.AddrPort]int{}, make([]byte, r.Size), []byte(nil)
	for range r.Count {
		n, from, err := p.socket().ReadFromAddrPort(got)
		if err != nil {
			return err
		}
		want = sized(r.Size).datagram(next[from], want)
		if err := difference(fmt.Sprint("datagram ", next[from], " from ", from), got[:n], want); err != nil {
			return err
		}
		next[from]++
	}
	return nil
}

func TestAForeignListenerOnTheNodesPortIsReportedUntilItGoes(t *testing.T) {
	p := path{newHost(), newHost(), overTCP}
	foreign, err := net.Listen("tcp", netip.AddrPortFrom(p.from, rds.NodePort).String())
	must(t, err)
	defer foreign.Close()
	a, far := p.sender(t), p.receiver(t)

	startPuppet(t, anyPort(p.from), p.config).exchange(t, a)
	_, err = a.WriteTo(nil, far.LocalAddr())
	wantError(t, err, rds.ErrNodeTaken)
	_, err = p.config.ListenNode(p.from.String())
	wantError(t, err, rds.ErrNodeTaken)
	if n := ownNode(p.from); n.Role != "waiting" {
		t.Errorf("got %+v", n)
	}

	must(t, foreign.Close())
	exchange(t, far, a)
	exchange(t, a, far)
}

func TestAPortThatItsHostCannotVerifyFailsInTimeOrIsClaimedAgain(t *testing.T) {
	t.Parallel()
	p := path{newHost(), newHost(), overTCP}
	host := startPuppet(t, anyPort(p.from), p.config)
	proven, far := p.sender(t), p.receiver(t)
	exchange(t, proven, far)
	var limit unix.Rlimit
	must(t, unix.Prlimit(host.Process.Pid, unix.RLIMIT_NOFILE, nil, &limit))
	must(t, unix.Prlimit(host.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}, nil))

	patient := p.sender(t)
	must(t, sized(100).send(patient, far.LocalAddrPort(), 0, 3))
	p.config.Timeout = refusalTimeout
	wantRefusal(t, p.sender(t), far, "out of descriptors")
	exchange(t, proven, far)

	must(t, unix.Prlimit(host.Process.Pid, unix.RLIMIT_NOFILE, &limit, nil))
	must(t, sized(100).receive(far, patient.LocalAddrPort(), 0, 3))
	must(t, patient.Flush(within(t, patience)))
}

func TestListenWaitsOutAHostThatIsClosing(t *testing.T) {
	t.Parallel()
	p := path{newHost(), newHost(), overTCP}
	first, peer := p.sender(t), startPuppet(t, anyPort(p.to), p.config)
	peer.exchange(t, first)
	must(t, first.Flush(within(t, patience)))
	peer.stop(t) // so the host waits in vain for it to hang up
	defer background(t, first.Close)()
	eventually(t, "the host is closing", func() bool { return !ownNode(p.from).Addr.IsValid() })
	exchange(t, p.sender(t), listen(t, p.config, anyPort(newHost())))
}
