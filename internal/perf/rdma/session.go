package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weft-rdma/weft/internal/control"
	"github.com/weft-rdma/weft/verbs"
)

// greetingPatience bounds how long a silent stranger can keep a server from its client.
const greetingPatience = time.Second

// Config holds the settings that each end chooses for itself.
type Config struct {
	Device   string
	Port     int // of the device, from 1
	GIDIndex int

	// Addr is the address to listen on or to dial from. By default a server listens
	// on all, and the routing table picks the client's.
	Addr netip.Addr

	// Timeout is how long the peer may be silent. It is at least [MinTimeout].
	Timeout time.Duration

	// MeasureCPU fills in [Result.CPUPercent].
	MeasureCPU bool
}

// A Session is one end of a run, with its queue pairs connected.
type Session struct {
	Options       Options
	Device        string
	LinkLayer     string
	Client        bool
	Local, Remote []verbs.Endpoint // one for each queue pair

	config  Config
	control *controlConn
	device  *verbs.Device
	port    verbs.PortAttr
	queues
	owned []func() error // what Close undoes, oldest first
}

// Dial agrees on a run with the server at "host:port". The session lasts no longer than ctx.
func Dial(ctx context.Context, server string, o Options, config Config) (*Session, error) {
	if err := cmp.Or(o.Check(), config.Check()); err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: config.Timeout}
	if config.Addr.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(config.Addr, 0))
	}
	conn, err := dialer.DialContext(ctx, "tcp", server)
	if err != nil {
		return nil, fmt.Errorf("%w; start the server first, and check its address and -p", err)
	}
	s := &Session{Options: o, Client: true, config: config}
	if s.control, err = openControl(ctx, conn, "server", config.Timeout, config.Timeout); err != nil {
		return nil, err
	}
	if err := s.setUp(); err != nil {
		return nil, s.abandon(err)
	}
	return s, nil
}

// Check tries the device, so that a mistake shows before the peer is involved.
func (c Config) Check() error {
	if c.Timeout < MinTimeout {
		return fmt.Errorf("--timeout is %v; it must be at least %v", c.Timeout, MinTimeout)
	}
	device, _, err := c.open(verbs.Config{})
	if err != nil {
		return err
	}
	return device.Close()
}

func (c Config) open(settings verbs.Config) (*verbs.Device, verbs.PortAttr, error) {
	device, err := settings.Open(c.Device)
	if err != nil {
		return nil, verbs.PortAttr{}, err
	}
	port, err := device.Port(c.Port)
	if err == nil && (c.GIDIndex < 0 || c.GIDIndex >= len(port.GIDs)) {
		err = fmt.Errorf("-x is %d, but the GIDs of port %d, from index 0, are %v", c.GIDIndex, c.Port, port.GIDs)
	}
	if err != nil {
		return nil, port, errors.Join(err, device.Close())
	}
	return device, port, nil
}

// A Listener is a server that waits for its one client.
type Listener struct {
	// Approve, if set, can refuse the options of a client that runs the right tool.
	Approve func(Options) error

	// Stranger, if set, is told of each connection that is passed over because it is not from Weft's tool.
	Stranger func(error)

	listener net.Listener
	tool     Tool
	config   Config
}

// Listen opens the control port. Port 0 picks one.
func Listen(tool Tool, port uint16, config Config) (*Listener, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(config.Addr, port)))
	if err != nil {
		return nil, fmt.Errorf("%w; give a free port with -p, and with --source_ip only an address of this host", err)
	}
	return &Listener{listener: listener, tool: tool, config: config}, nil
}

// Addr returns the address and port that the server listens on.
func (l *Listener) Addr() netip.AddrPort { return addrPort(l.listener.Addr()) }

// Accept waits for a client, and stops listening. If it refuses the client's
// options, both ends learn why. The session lasts no longer than ctx.
func (l *Listener) Accept(ctx context.Context) (_ *Session, err error) {
	s := &Session{config: l.config}
	if s.control, err = l.awaitClient(ctx); err != nil {
		return nil, err
	}
	if err = s.control.receive(kindOptions, &s.Options); err == nil {
		err = l.agree(s.Options, s.control.peer)
	}
	if err == nil {
		err = s.setUp()
	}
	if err != nil {
		return nil, s.abandon(err)
	}
	return s, nil
}

func (l *Listener) awaitClient(ctx context.Context) (*controlConn, error) {
	defer l.listener.Close()
	defer context.AfterFunc(ctx, func() { _ = l.listener.Close() })()
	for {
		conn, err := l.listener.Accept()
		if err != nil {
			return nil, fmt.Errorf("waiting for a client: %w", cmp.Or(context.Cause(ctx), err))
		}
		c, err := openControl(ctx, conn, "client", greetingPatience, l.config.Timeout)
		if err == nil {
			return c, nil
		}
		if l.Stranger != nil && ctx.Err() == nil {
			l.Stranger(err)
		}
	}
}

func (l *Listener) agree(o Options, client string) error {
	err := o.Check()
	if err == nil && o.Tool != l.tool {
		err = fmt.Errorf("the server is %v but the client is %v; run the same tool at both ends", l.tool, o.Tool)
	}
	if err == nil && l.Approve != nil {
		err = l.Approve(o)
	}
	if err != nil {
		return fmt.Errorf("refused %s: %w", client, err)
	}
	return nil
}

func (s *Session) setUp() error {
	if err := s.openDevice(); err != nil {
		return err
	}
	if err := s.Options.fit(s.device.Attr(), s.port); err != nil {
		return err
	}
	if s.Client {
		return s.connectClient()
	}
	return s.connectServer()
}

func (s *Session) openDevice() error {
	settings, err := control.DeviceConfig(s.control.conn)
	if err != nil {
		return err
	}
	if s.device, s.port, err = s.config.open(settings); err != nil {
		return err
	}
	s.own(s.device.Close)
	s.Device, s.LinkLayer = s.device.Attr().Name, s.port.LinkLayer
	return nil
}

func (s *Session) own(undo func() error) { s.owned = append(s.owned, undo) }

func (s *Session) abandon(err error) error {
	err = s.control.fail(err)
	return errors.Join(err, s.Close())
}

// Close frees everything. It does not wait for the peer.
func (s *Session) Close() error {
	s.control.close()
	owned := s.owned
	s.owned = nil
	for _, undo := range slices.Backward(owned) {
		if err := undo(); err != nil {
			return err // the older objects are then still in use
		}
	}
	return nil
}
