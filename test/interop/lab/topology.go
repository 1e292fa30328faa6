//go:build interop

package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const firstLink = "veth0"

var links atomic.Int32 // made by name so far, to keep them apart

func newLinkName() string { return fmt.Sprint("link", links.Add(1)) }

// Alone makes a network namespace with only a loopback link, for the length of the test.
func Alone(t testing.TB) *Host {
	t.Helper()
	return newNamespace(t).host("lo")
}

// Pair makes two network namespaces and [Join]s them.
func Pair(t testing.TB) (a, b *Host) {
	t.Helper()
	return join(t, Alone(t), Alone(t), firstLink)
}

// Join adds a veth pair between two namespaces and returns its ends. The link
// is up and has no addresses yet; see [Host.AddAddr].
func Join(t testing.TB, a, b *Host) (aEnd, bEnd *Host) {
	t.Helper()
	return join(t, a, b, newLinkName())
}

func join(t testing.TB, a, b *Host, link string) (aEnd, bEnd *Host) {
	t.Helper()
	a.Run(t, "ip", "link", "add", link, "type", "veth", "peer", "name", link, "netns", b.name)
	aEnd, bEnd = namespace(a.name).host(link), namespace(b.name).host(link)
	aEnd.SetLink(t, true)
	bEnd.SetLink(t, true)
	return aEnd, bEnd
}

// JoinDelayed is [Join] for a link on which every packet takes as long as delay.
// The test process carries them between two tun devices, as not every kernel has netem.
func JoinDelayed(t testing.TB, a, b *Host, delay time.Duration) (aEnd, bEnd *Host) {
	t.Helper()
	link := newLinkName()
	aEnd, bEnd = namespace(a.name).host(link), namespace(b.name).host(link)
	aTun, bTun := aEnd.openTun(t), bEnd.openTun(t)
	var carriers sync.WaitGroup
	carriers.Go(func() { carry(aTun, bTun, delay) })
	carriers.Go(func() { carry(bTun, aTun, delay) })
	t.Cleanup(func() {
		_, _ = aTun.Close(), bTun.Close()
		carriers.Wait()
	})
	return aEnd, bEnd
}

func (h *Host) openTun(t testing.TB) (tun *os.File) {
	t.Helper()
	err := namespace(h.name).enter(func() error {
		request, err := unix.NewIfreq(h.link)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
			return errors.Join(err, unix.Close(fd))
		}
		tun = os.NewFile(uintptr(fd), h.link)
		return nil
	})
	if err != nil {
		t.Fatalf("make a tun device on %v: %v", h, err)
	}
	h.SetLink(t, true)
	return tun
}

// carry passes packets on, each after delay, until from is closed.
func carry(from, to *os.File, delay time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	const mtu, capacity = 1500, 8192
	line := make(chan packet, capacity)
	go func() {
		defer close(line)
		for {
			data := make([]byte, mtu)
			n, err := from.Read(data)
			if err != nil {
				return
			}
			line <- packet{data[:n], time.Now().Add(delay)}
		}
	}()
	for p := range line {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.data) // a link that is down loses it
	}
}

// Bridge makes a namespace for each list of IPv4 addresses, all on one bridge.
// They know each other's hardware addresses from the start, because the kernel
// limits the neighbours that it learns, over all namespaces together.
func Bridge(t testing.TB, addrs [][]netip.Prefix) []*Host {
	t.Helper()
	const link = firstLink
	mac := func(i int) net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, byte(i >> 8), byte(i)} }
	hub := Alone(t)
	hosts := make([]*Host, len(addrs))
	wiring := []string{"link add bridge0 up type bridge"}
	for i := range hosts {
		hosts[i] = newNamespace(t).host(link)
		wiring = append(wiring, fmt.Sprintf("link add port%d up master bridge0 type veth peer name %s address %v netns %v",
			i, link, mac(i), hosts[i]))
	}
	hub.ipBatch(t, wiring)
	for i, h := range hosts {
		setup := []string{"link set " + link + " addrgenmode none", "link set " + link + " up"}
		for j := range addrs {
			for _, addr := range addrs[j] {
				if i == j {
					setup = append(setup, fmt.Sprintf("addr add %v dev %s", addr, link))
				} else {
					setup = append(setup, fmt.Sprintf("neigh add %v lladdr %v dev %s nud permanent", addr.Addr(), mac(j), link))
				}
			}
		}
		h.ipBatch(t, setup)
	}
	return hosts
}

func (h *Host) ipBatch(t testing.TB, commands []string) {
	t.Helper()
	cmd := h.Command(t.Context(), "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if _, err := output(cmd); err != nil {
		t.Fatal(err)
	}
}

// Route sends what h has for dst out of its link.
func (h *Host) Route(t testing.TB, dst netip.Addr) {
	t.Helper()
	h.Run(t, "ip", "route", "add", dst.String(), "dev", h.link)
}

// SendFrom makes the IPv4 connections that h opens from one address leave from another.
func (h *Host) SendFrom(t testing.TB, from, instead netip.Addr) {
	t.Helper()
	h.Run(t, "nft", fmt.Sprintf(`table ip translate {
		chain postrouting {
			type nat hook postrouting priority 100
			oifname %q ip saddr %v snat to %v
		}
	}`, h.link, from, instead))
}

// AwaitReach returns once a packet from h has arrived at addr in another
// namespace. A link that has just come up may lose the first few.
func (h *Host) AwaitReach(t testing.TB, other *Host, addr netip.Addr) {
	t.Helper()
	from, to := h.listenUDP(t, nil), other.listenUDP(t, addr.AsSlice())
	defer from.Close()
	defer to.Close()
	Await(t, fmt.Sprintf("%v to reach %v", h, addr), func() bool {
		_, _ = from.WriteTo(nil, to.LocalAddr()) // fails while there is no route
		_ = to.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		_, _, err := to.ReadFrom(make([]byte, 1))
		return err == nil
	})
}

func (h *Host) listenUDP(t testing.TB, ip net.IP) (conn *net.UDPConn) {
	t.Helper()
	err := namespace(h.name).enter(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{IP: ip})
		return err
	})
	if err != nil {
		t.Fatalf("listen on %v: %v", h, err)
	}
	return conn
}
