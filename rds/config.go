package rds

import (
	"cmp"
	"crypto/tls"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/local"
)

const (
	// MaxDatagram is the length of the largest datagram.
	MaxDatagram = wire.MaxPayload

	// NodePort is the TCP port on which hosts reach each other. Both must be
	// able to connect to the other's.
	NodePort = wire.Port
)

const (
	defaultBuffer  = 4 << 20
	maxBuffer      = 1 << 30
	defaultTimeout = 30 * time.Second
	maxTimeout     = 100 * 365 * 24 * time.Hour // as good as for ever, and sums of it do not overflow

	firstEphemeralPort = 1 << 15
	ephemeralPorts     = 1 << 15
)

// A Config holds a socket's settings. The zero value gives the defaults.
type Config struct {
	// SendBuffer is how many bytes may await delivery to each destination before
	// writes to it wait. The default is 4 MiB, and the limit 1 GiB.
	SendBuffer int

	// ReceiveBuffer is how many unread bytes make the port congested. It clears
	// below half of that. The default is 4 MiB, and the limit 1 GiB.
	//
	// Neither buffer limits the size of a datagram, or takes memory while empty.
	ReceiveBuffer int

	// Timeout is how long datagrams wait for a host that cannot be reached, or a
	// port that is not bound, before they fail. The default is 30 s.
	Timeout time.Duration

	// DisableSharedMemory sends over TCP to this host's other addresses, as
	// WEFT_SHM=off does. Sockets of one IP address always use shared memory.
	DisableSharedMemory bool

	// DisableDirectCopy keeps the processes of this host out of each other's memory, as
	// WEFT_DIRECT=off does. Transfers to and from the socket then go through shared rings.
	DisableDirectCopy bool

	// The next three belong to the IP address's node. Listen fails with [ErrNodeSettings] if
	// they differ from those it runs with, except that a [Node] supplies any that are unset.

	// Paths are up to 7 more addresses of this host, on other interfaces, over which
	// traffic goes on when the way to a peer fails. The default is WEFT_PATHS.
	Paths []netip.Addr

	// Allow, unless it is empty, limits the other IP addresses with which sockets
	// exchange datagrams. Writes to any other fail with EACCES.
	Allow []netip.Prefix

	// TLS puts all that goes over TCP under mutual TLS 1.3, and refuses any peer without a
	// certificate for its address from RootCAs. It needs a certificate that is valid for
	// the socket's own address, as both client and server. See [LoadTLS].
	TLS *tls.Config

	// Logger gets connection events and the faults of peers. The default is
	// silent, unless WEFT_LOG names a level such as debug. The events of an IP
	// address go to the logger of the first socket that the process binds to it.
	Logger *slog.Logger
}

// complete checks the settings and fills in the defaults.
func (cfg Config) complete() (Config, error) {
	switch {
	case cfg.SendBuffer < 0 || cfg.SendBuffer > maxBuffer:
		return cfg, invalid("SendBuffer is %d; it must be from 0 (the default) to 1 GiB", cfg.SendBuffer)
	case cfg.ReceiveBuffer < 0 || cfg.ReceiveBuffer > maxBuffer:
		return cfg, invalid("ReceiveBuffer is %d; it must be from 0 (the default) to 1 GiB", cfg.ReceiveBuffer)
	case cfg.Timeout != 0 && cfg.Timeout < time.Millisecond:
		return cfg, invalid("Timeout is %v; it must be 0 (the default) or at least 1ms", cfg.Timeout)
	}
	cfg.SendBuffer = cmp.Or(cfg.SendBuffer, defaultBuffer)
	cfg.ReceiveBuffer = cmp.Or(cfg.ReceiveBuffer, defaultBuffer)
	cfg.Timeout = min(cmp.Or(cfg.Timeout, defaultTimeout), maxTimeout)
	sharedMemory, err := settings.SharedMemory()
	cfg.DisableSharedMemory = cfg.DisableSharedMemory || !sharedMemory
	direct, directErr := settings.DirectCopy()
	cfg.DisableDirectCopy = cfg.DisableDirectCopy || !direct
	if err = cmp.Or(err, directErr); cfg.Logger == nil && err == nil {
		cfg.Logger, err = settings.Logger()
	}
	return cfg, err
}

// Listen binds a socket to "host:port" with the default settings. The host is
// one address of this machine or a name for it, never a wildcard. Port 0 picks
// a free port.
func Listen(address string) (*Conn, error) { return Config{}.Listen(address) }

// Listen is [Listen] with these settings.
func (cfg Config) Listen(address string) (*Conn, error) {
	addr, err := ResolveAddr(address)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	c, err := cfg.listen(addr.AddrPort)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: addr, Err: err}
	}
	return c, nil
}

func (cfg Config) listen(addr netip.AddrPort) (*Conn, error) {
	cfg, err := cfg.prepare(addr.Addr())
	if err != nil {
		return nil, err
	}
	n, err := cfg.acquire(addr.Addr(), false)
	if err != nil {
		return nil, err
	}
	rings, bound, err := bind(addr)
	if err != nil {
		n.Release(false)
		return nil, err
	}
	return newConn(cfg, bound, rings, n), nil
}

// prepare completes the settings for use on ip, which must be this host's.
func (cfg Config) prepare(ip netip.Addr) (Config, error) {
	if err := checkUnicast(ip); err != nil {
		return cfg, err
	}
	if isLocal, err := sock.IsLocal(ip); err != nil {
		return cfg, err
	} else if !isLocal {
		return cfg, explain(syscall.EADDRNOTAVAIL, "%v is not an address of this host; `ip address` lists them", ip)
	}
	return cfg.complete()
}

func bind(addr netip.AddrPort) (*local.Receiver, netip.AddrPort, error) {
	switch addr.Port() {
	case 0:
		return bindEphemeral(addr.Addr())
	case wire.ProbePort:
		return nil, addr, invalid("RDS reserves port 1; use 2 to 65535, or 0 for any free port")
	}
	rings, err := local.Bind(addr)
	if errors.Is(err, syscall.EADDRINUSE) {
		err = explain(syscall.EADDRINUSE, "address already in use; `weft rds-info -k` shows by whom")
	}
	return rings, addr, err
}

func bindEphemeral(ip netip.Addr) (*local.Receiver, netip.AddrPort, error) {
	start := rand.IntN(ephemeralPorts)
	for i := range ephemeralPorts {
		addr := netip.AddrPortFrom(ip, uint16(firstEphemeralPort+(start+i)%ephemeralPorts))
		if rings, err := local.Bind(addr); !errors.Is(err, syscall.EADDRINUSE) {
			return rings, addr, err
		}
	}
	return nil, netip.AddrPort{}, explain(syscall.EADDRINUSE, "ports %d and up are all in use; name a lower one", firstEphemeralPort)
}
