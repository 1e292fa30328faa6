package udp

import (
	"bytes"
	"crypto/rand"
	"log/slog"
	"net/netip"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/spin"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type arrival struct {
	packet  link.Packet
	payload []byte
}

// A queuePair records what it is given.
type queuePair struct {
	link.Owner // the methods that a datagram link never calls
	mu         sync.Mutex
	arrivals   chan arrival
	resumed    chan struct{}
}

func newQueuePair() *queuePair {
	return &queuePair{arrivals: make(chan arrival, 256), resumed: make(chan struct{}, 1)}
}

func (q *queuePair) Enter()            { q.mu.Lock() }
func (q *queuePair) Leave(*link.Round) { q.mu.Unlock() }
func (q *queuePair) Resume()           { spin.Signal(q.resumed) }

func (q *queuePair) Receive(r *link.Round, _ link.Link, p *link.Packet, payload []byte) {
	if q.mu.TryLock() {
		panic("Receive without Enter")
	}
	q.arrivals <- arrival{*p, bytes.Clone(payload)}
	r.N = min(r.N+1, len(r.Out))
}

// expect checks that these are the next datagrams, so it also shows that nothing came before them.
func (q *queuePair) expect(t *testing.T, list ...arrival) {
	t.Helper()
	for _, want := range list {
		if got := await(t, q.arrivals); got.packet != want.packet || !bytes.Equal(got.payload, want.payload) {
			t.Fatalf("got %+v with %d bytes, want %+v with %d", got.packet, len(got.payload), want.packet, len(want.payload))
		}
	}
}

func await[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return v
}

// A device has queue pairs 0 and 1, which are both in every group. A QP number
// is the device's UDP port, and then a byte for the queue pair.
type device struct {
	*Port
	qps  [2]*queuePair
	addr netip.AddrPort
}

func portOf(qpn uint32) uint16 { return uint16(qpn >> 8) }

func (d *device) qpn(i int) uint32 { return uint32(d.addr.Port())<<8 | uint32(i) }

func (d *device) Owner(qpn uint32) link.Owner {
	if i := int(qpn & 0xFF); i < len(d.qps) {
		return d.qps[i]
	}
	return nil
}

func (d *device) Members(provider.GID) []link.Owner { return []link.Owner{d.qps[0], d.qps[1]} }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openDevice takes an empty ip for a device without an address.
func openDevice(t *testing.T, ip string) *device {
	t.Helper()
	engine, err := link.NewEngine(slog.New(slog.DiscardHandler))
	must(t, err)
	t.Cleanup(engine.Close)
	d := &device{qps: [2]*queuePair{newQueuePair(), newQueuePair()}}
	if ip != "" {
		d.addr = netip.AddrPortFrom(netip.MustParseAddr(ip), 0)
	}
	d.Port, err = Open(engine, d, d.addr, portOf)
	must(t, err)
	t.Cleanup(d.Close)
	if ip != "" {
		d.addr = netip.AddrPortFrom(d.addr.Addr(), boundPort(t, d.Port))
	}
	return d
}

func boundPort(t *testing.T, p *Port) uint16 {
	t.Helper()
	name, err := unix.Getsockname(p.unicast.fd)
	must(t, err)
	if name, ok := name.(*unix.SockaddrInet4); ok {
		return uint16(name.Port)
	}
	return uint16(name.(*unix.SockaddrInet6).Port)
}

func (d *device) toGroup(t *testing.T, group provider.GID) link.Link {
	t.Helper()
	l, err := d.ToGroup(group)
	must(t, err)
	return l
}

// newGroup is random, because groups are shared with every other test on the host.
func newGroup() (group provider.GID) {
	rand.Read(group[:])
	group[0] = 0xFF
	return group
}

func unicast(dst uint32, size int) arrival {
	payload := make([]byte, provider.GRHLen+size)
	rand.Read(payload)
	return arrival{link.Packet{Op: link.Datagram, Flags: link.First | link.Last, Src: 7, Dst: dst, RKey: 0x11223344, Tag: 9}, payload}
}

func multicast(group provider.GID) arrival {
	a := unicast(provider.MulticastQPN, 16)
	copy(a.payload[provider.GRHDestination:], group[:])
	return a
}

// sendAll waits whenever the link refuses.
func sendAll(t *testing.T, l link.Link, from *queuePair, list ...arrival) {
	t.Helper()
	deadline := time.After(patience)
	for {
		if list = list[send(l, from, list...):]; len(list) == 0 {
			return
		}
		select {
		case <-from.resumed:
		case <-deadline:
			t.Errorf("%d datagrams are still held", len(list))
			return
		}
	}
}

// send sends one batch, and returns how many datagrams the link took.
func send(l link.Link, from link.Owner, list ...arrival) int {
	l.Begin()
	defer l.End()
	for i := range list {
		room, ok := l.Reserve(from, &list[i].packet, len(list[i].payload))
		if !ok {
			return i
		}
		copy(room, list[i].payload)
		l.Commit()
	}
	return len(list)
}
