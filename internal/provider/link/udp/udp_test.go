package udp

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/datagram"
)

func TestUnicastKeepsFieldsAndOrder(t *testing.T) {
	for _, ip := range []string{"127.0.0.1", "::1"} {
		t.Run(ip, func(t *testing.T) {
			a, b := openDevice(t, ip), openDevice(t, ip)
			list := []arrival{unicast(b.qpn(0), 0), unicast(b.qpn(0), 4096), unicast(b.qpn(1), 1)}
			list[0].packet.Flags |= link.Solicited
			list[1].packet.Flags |= link.HasImm
			list[1].packet.Imm = 0xCAFE
			for size := range 2*batchLen + 1 {
				list = append(list, unicast(b.qpn(0), size))
			}
			sendAll(t, a.To(b.addr.Addr()), a.qps[0], list...)
			b.qps[0].expect(t, list[:2]...)
			b.qps[1].expect(t, list[2])
			b.qps[0].expect(t, list[3:]...)
		})
	}
}

func TestOpenNamesATakenPort(t *testing.T) {
	d := openDevice(t, "127.0.0.1")
	if _, err := Open(d.engine, d, d.addr, portOf); !errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("got %v, want EADDRINUSE", err)
	}
}

func encode(a arrival) []byte { return append(headerOf(&a.packet).Append(nil), a.payload...) }

func TestGarbageIsDropped(t *testing.T) {
	d, group := openDevice(t, "127.0.0.1"), newGroup()
	must(t, d.Join(group))
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(d.addr))
	must(t, err)
	defer conn.Close()
	good := unicast(d.qpn(0), 8)
	for _, b := range [][]byte{
		nil,
		bytes.Repeat([]byte{'x'}, 100),
		encode(unicast(d.qpn(0), 0))[:datagram.HeaderLen+provider.GRHLen-1],
		encode(unicast(d.qpn(0), 4097)),
		encode(unicast(d.qpn(0), 9000)),
		encode(unicast(d.qpn(2), 8)),
		encode(multicast(group)),
		bytes.Repeat([]byte{'x'}, datagram.ControlLen),
		datagram.Control{Kind: datagram.Grant, Position: 1}.Append(nil),
		encode(good),
	} {
		_, err := conn.Write(b)
		must(t, err)
	}
	d.qps[0].expect(t, good)
}

func TestSendErrorDropsOnlyThatDatagram(t *testing.T) {
	d := openDevice(t, "127.0.0.1")
	toPortZero, good := unicast(0, 8), unicast(d.qpn(0), 8)
	send(d.To(netip.IPv6Loopback()), d.qps[0], unicast(d.qpn(0), 8))
	send(openDevice(t, "").To(d.addr.Addr()), d.qps[0], unicast(d.qpn(0), 8))
	send(d.To(d.addr.Addr()), d.qps[0], toPortZero, good, toPortZero, good)
	d.qps[0].expect(t, good, good)
}

func TestMulticastReachesEachMemberOnce(t *testing.T) {
	devices := []*device{openDevice(t, ""), openDevice(t, "127.0.0.1"), openDevice(t, "::1")}
	group := newGroup()
	for _, d := range devices {
		must(t, d.Join(group))
	}
	for _, from := range append(devices, openDevice(t, "")) {
		list := []arrival{multicast(group), multicast(group)}
		send(from.toGroup(t, group), from.qps[0], list...)
		for _, d := range devices {
			d.qps[0].expect(t, list...)
			d.qps[1].expect(t, list...)
		}
	}
}

func TestGroupHearsOnlyItsOwnDatagrams(t *testing.T) {
	d, group := openDevice(t, "127.0.0.1"), newGroup()
	must(t, d.Join(group))
	sharesTheIPGroup, notMulticast, good := multicast(newGroup()), multicast(group), multicast(group)
	notMulticast.packet.Dst = d.qpn(0)
	send(d.toGroup(t, group), d.qps[0], sharesTheIPGroup, notMulticast, good)
	d.qps[0].expect(t, good)
}

func TestLeaveAndJoinAgain(t *testing.T) {
	d, witness, group := openDevice(t, ""), openDevice(t, ""), newGroup()
	must(t, witness.Join(group))
	must(t, d.Join(group))
	d.Leave(group)
	missed, heard := multicast(group), multicast(group)
	send(d.toGroup(t, group), d.qps[0], missed)
	witness.qps[0].expect(t, missed)
	must(t, d.Join(group))
	send(d.toGroup(t, group), d.qps[0], heard)
	d.qps[0].expect(t, heard)
}

func TestMoreGroupsThanOneSocketMayJoin(t *testing.T) {
	d := openDevice(t, "")
	for range 32 {
		group := newGroup()
		must(t, d.Join(group))
		a := multicast(group)
		send(d.toGroup(t, group), d.qps[0], a)
		d.qps[0].expect(t, a)
	}
}

func TestClosedPortRefusesGroupsAndDropsDatagrams(t *testing.T) {
	a, b, group := openDevice(t, "127.0.0.1"), openDevice(t, "127.0.0.1"), newGroup()
	stale := a.To(b.addr.Addr())
	a.Close()
	successor := openDevice(t, "127.0.0.1") // it may get the same descriptor
	good := unicast(b.qpn(0), 8)
	send(stale, a.qps[0], unicast(b.qpn(0), 8))
	send(successor.To(b.addr.Addr()), a.qps[0], good)
	b.qps[0].expect(t, good)

	if _, err := a.ToGroup(group); !errors.Is(err, net.ErrClosed) {
		t.Errorf("ToGroup: got %v, want net.ErrClosed", err)
	}
	if err := a.Join(group); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Join: got %v, want net.ErrClosed", err)
	}
}

func TestFullSocketRefusesThenResumes(t *testing.T) {
	// UDP on loopback is never full. This kind of socket is, and ignores the address.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { unix.Close(pair[0]); unix.Close(pair[1]) })
	must(t, unix.SetsockoptInt(pair[0], unix.SOL_SOCKET, unix.SO_SNDBUF, 32<<10))
	must(t, unix.SetsockoptTimeval(pair[1], unix.SOL_SOCKET, unix.SO_RCVTIMEO, new(unix.NsecToTimeval(patience.Nanoseconds()))))
	d := openDevice(t, "127.0.0.1")
	l := d.To(d.addr.Addr())
	l.(*route).targets[0].fd = pair[0]
	l.(*route).multicast = true // so that only the socket holds it
	waiter, detached := d.qps[0], d.qps[1]

	var list []arrival
	for range 100 {
		list = append(list, unicast(1, 4096))
	}
	taken := send(l, waiter, list...)
	if taken == len(list) || send(l, detached, list[taken]) != 0 {
		t.Fatal("the full socket refused nothing")
	}
	l.Detach(detached)

	buffer := make([]byte, datagram.MaxLen)
	for i, want := range list[:taken] {
		n, err := unix.Read(pair[1], buffer)
		for errors.Is(err, unix.EINTR) {
			n, err = unix.Read(pair[1], buffer)
		}
		if must(t, err); !bytes.Equal(buffer[:n], encode(want)) {
			t.Fatalf("datagram %d is not the one that was committed", i)
		}
	}
	await(t, waiter.resumed)
	if send(l, waiter, list[taken]) != 1 {
		t.Error("the link was still full after Resume")
	}
	if len(detached.resumed) > 0 {
		t.Error("a detached owner was resumed")
	}
}

func TestEngineServesWhatAPollerLeft(t *testing.T) {
	d := openDevice(t, "127.0.0.1")
	l := d.To(d.addr.Addr())
	var list []arrival
	for range 40 {
		list = append(list, unicast(d.qpn(0), 8))
	}
	// Finding work this often claims the source, and each round is then full after one datagram.
	poll := func() { l.Source().Poll(&link.Round{Out: make([]provider.WC, 1)}) }
	for range 10 {
		for _, a := range list[:30] {
			sendAll(t, l, d.qps[0], a)
			poll()
		}
		sendAll(t, l, d.qps[0], list[30:]...)
		poll()
		d.qps[0].expect(t, list...)
	}
}

// A tally is a queue pair that only signals arrivals.
type tally struct {
	*queuePair
	arrived chan struct{}
}

func (q *tally) Receive(*link.Round, link.Link, *link.Packet, []byte) { q.arrived <- struct{}{} }

type onlyOwner struct {
	link.Directory
	owner link.Owner
}

func (d onlyOwner) Owner(uint32) link.Owner { return d.owner }

func TestNoAllocationPerDatagram(t *testing.T) {
	q := &tally{newQueuePair(), make(chan struct{}, 1)}
	d := openDevice(t, "127.0.0.1")
	port, err := Open(d.engine, onlyOwner{owner: q}, netip.AddrPortFrom(d.addr.Addr(), 0), portOf)
	must(t, err)
	defer port.Close()
	l, list := d.To(d.addr.Addr()), []arrival{unicast(uint32(boundPort(t, port))<<8, 64)}
	if n := testing.AllocsPerRun(200, func() { send(l, q, list...); <-q.arrived }); n != 0 {
		t.Errorf("%v allocations for each datagram", n)
	}
}
