package cm

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

const network = "rdma"

// A PortSpace is the kind of service behind a port. Both ends must name the same.
// On weft0 the spaces share one set of port numbers, which is TCP's.
type PortSpace = provider.PortSpace

// The port spaces.
const (
	SpaceTCP = provider.SpaceTCP // RC or UC connections; the only one that peers other than Weft have
	SpaceUDP = provider.SpaceUDP // looks up a UD queue pair: see [Conn.Datagram]
	SpaceSDP = provider.SpaceSDP
	SpaceIB  = provider.SpaceIB
)

// MaxPrivateData is the most private data that a request, an acceptance or a
// rejection carries. Linux's siw takes 252 bytes.
const MaxPrivateData = provider.MaxPrivateData

// None stands for 0 in those fields of [Params] where 0 means the default.
const None = -1

// ErrDisconnected is why a connection ended, if either end asked for that.
var ErrDisconnected = provider.ErrDisconnected

// A RejectError means that the listener turned the request down. Its field
// PrivateData is what the listener gave to [Request.Reject].
type RejectError = provider.RejectError

// A Config holds the settings of listeners and dialled connections. The zero value gives the defaults.
type Config struct {
	// Device is where queue pairs are made, for [Params] that bring none. By
	// default it is a weft0 that is open while anything of this package uses it.
	Device *verbs.Device

	Space PortSpace

	// LocalAddr is the address to dial from. By default the routing table decides.
	LocalAddr netip.Addr
}

// Params are one end's terms for a connection. The zero value gives the defaults.
type Params struct {
	// QP is the queue pair to connect, in RESET or INIT, and stays the caller's to
	// close. If it is nil, the Conn makes one, with a PD and a CQ, and closes them.
	QP *verbs.QP

	// Cap is the size of a queue pair that the Conn makes.
	Cap verbs.QPCap

	// Prepare is called before the peer can send, to register memory and post
	// receives. A peer that is not Weft hangs up on a Send that finds none posted.
	// The connection does not exist yet: a dialler knows only RemoteAddr, and Done is nil.
	Prepare func(*Conn) error

	// PrivateData goes with the request or the acceptance. It is read after Prepare,
	// which may therefore fill it in, with a region's key for instance.
	PrivateData []byte

	// IRD is how many Reads and atomics the peer may have in flight, and ORD how many
	// we may. Each is lowered to what the peer offers. The default is the device's limit.
	IRD, ORD int

	// RNRRetry is how often a Send is retried while the peer has no receive posted:
	// [None] or 1 to 6. By default there is no end to it.
	RNRRetry int
}

func (p Params) offer(device *verbs.Device) (provider.Offer, error) {
	maxReads := device.Attr().MaxReads
	switch {
	case min(p.IRD, p.ORD) < None || max(p.IRD, p.ORD) > maxReads:
		return provider.Offer{}, invalid("IRD is %d and ORD is %d; the limit is %d", p.IRD, p.ORD, maxReads)
	case p.RNRRetry < None || p.RNRRetry > verbs.RNRRetryForever:
		return provider.Offer{}, invalid("RNRRetry is %d; the limit is 7, which means for ever", p.RNRRetry)
	}
	value := func(given, byDefault int) int { return max(cmp.Or(given, byDefault), 0) }
	return provider.Offer{
		PrivateData: p.PrivateData,
		IRD:         value(p.IRD, maxReads),
		ORD:         value(p.ORD, maxReads),
		RNRRetry:    uint8(value(p.RNRRetry, verbs.RNRRetryForever)),
	}, checkPrivateData(p.PrivateData)
}

func checkPrivateData(data []byte) error {
	if len(data) > MaxPrivateData {
		return invalid("the private data has %d bytes; the limit is %d", len(data), MaxPrivateData)
	}
	return nil
}

func invalid(format string, args ...any) error {
	return provider.Errorf(syscall.EINVAL, format, args...)
}

func opError(op string, addr netip.AddrPort, err error) error {
	if !addr.IsValid() {
		return &net.OpError{Op: op, Net: network, Err: err}
	}
	return &net.OpError{Op: op, Net: network, Addr: net.TCPAddrFromAddrPort(addr), Err: err}
}

// resolve returns the addresses of "host:port". An empty host gives the one fallback.
func resolve(ctx context.Context, address string, fallback netip.Addr) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	ips := []netip.Addr{fallback}
	if literal, err := netip.ParseAddr(host); err == nil {
		ips[0] = literal
	} else if host != "" {
		if ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host); err != nil {
			return nil, err
		}
	}
	var addrs []netip.AddrPort
	for _, ip := range ips {
		addrs = append(addrs, netip.AddrPortFrom(ip.Unmap(), uint16(port)))
	}
	return addrs, nil
}

// shared is the device that serves when the caller names none.
var shared struct {
	mu     sync.Mutex
	device *verbs.Device
	users  int
}

// useDevice returns chosen, or the shared device if that is nil, and what to call when done with it.
func useDevice(chosen *verbs.Device) (*verbs.Device, func(), error) {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if chosen != nil && chosen != shared.device {
		return chosen, func() {}, nil
	}
	if shared.device == nil {
		device, err := verbs.Open("")
		if err != nil {
			return nil, nil, err
		}
		shared.device = device
	}
	shared.users++
	return shared.device, sync.OnceFunc(releaseShared), nil
}

func releaseShared() {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	// It stays open, and is used again, if the program has objects of its own on it.
	if shared.users--; shared.users == 0 && shared.device.Close() == nil {
		shared.device = nil
	}
}
