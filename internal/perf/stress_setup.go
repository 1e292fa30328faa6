package perf

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// proposalTimeout bounds how long a silent client can keep a passive end from the real one.
const proposalTimeout = 3 * time.Second

// StressConfig holds the settings that each end chooses for itself.
type StressConfig struct {
	// Timeout is how long a peer may stay silent before the run fails. It must be positive.
	Timeout time.Duration
	// ConnectRetries is how many more times, a second apart, the active end dials.
	ConnectRetries uint
	// MeasureCPU fills in [StressSample.CPUPercent].
	MeasureCPU bool
	// Socket is the tasks' configuration, but for its buffers and timeout.
	// Its Allow also limits the control connection.
	Socket rds.Config
}

// Allows reports whether a run may have peer as its other end.
func (cfg StressConfig) Allows(peer netip.Addr) bool {
	return len(cfg.Socket.Allow) == 0 || slices.ContainsFunc(cfg.Socket.Allow, func(p netip.Prefix) bool { return p.Contains(peer) })
}

// DialStress agrees on a run with the passive end that o names.
func DialStress(ctx context.Context, o stress.Options, cfg StressConfig) (*Stress, error) {
	if err := checkOptions(o); err != nil {
		return nil, err
	}
	if !cfg.Allows(o.Passive) {
		return nil, fmt.Errorf("--allow does not admit the passive end, %v", o.Passive)
	}
	conn, err := dialControl(ctx, o, cfg)
	if err != nil {
		return nil, err
	}
	s := &Stress{Options: o, cfg: cfg, control: newControl(conn), active: true}
	if err = s.bindTasks(o.Active, o.Passive); err == nil {
		err = bounded(ctx, conn, cfg.Timeout, func() error { return s.control.propose(o) })
	}
	if err != nil {
		s.discard()
		return nil, err
	}
	return s, nil
}

func dialControl(ctx context.Context, o stress.Options, cfg StressConfig) (net.Conn, error) {
	dialer := net.Dialer{Timeout: cfg.Timeout}
	for retries := cfg.ConnectRetries; ; retries-- {
		conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(o.Active, 0), netip.AddrPortFrom(o.Passive, o.Port))
		if err == nil {
			return conn, nil
		}
		if retries == 0 || !sleep(ctx, time.Second) {
			return nil, fmt.Errorf("%w; check -s, -r and -p, and start the passive end first or give --connect-retries", err)
		}
	}
}

// bounded runs exchange, ending its I/O on conn after timeout or with ctx.
func bounded(ctx context.Context, conn net.Conn, timeout time.Duration, exchange func() error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	err := exchange()
	if !stop() {
		return fmt.Errorf("waiting for %v on the control connection: %w", conn.RemoteAddr(), ctx.Err())
	}
	return err
}

// A StressListener is a passive end that waits for its one run.
type StressListener struct {
	listener *net.TCPListener
	host     netip.Addr
	cfg      StressConfig
}

// ListenStress opens the control port on addr, and on no other address. Port 0 picks one.
func ListenStress(addr netip.AddrPort, cfg StressConfig) (*StressListener, error) {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return nil, fmt.Errorf("%w; give an address of this host with -r and a free port with -p", err)
	}
	return &StressListener{listener: listener, host: addr.Addr(), cfg: cfg}, nil
}

// Addr returns the address and port that an active end must dial.
func (l *StressListener) Addr() netip.AddrPort {
	return netip.AddrPortFrom(l.host, tcpAddrPort(l.listener.Addr()).Port())
}

func tcpAddrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
}

// Close stops listening. [StressListener.Accept] does so itself.
func (l *StressListener) Close() { _ = l.listener.Close() }

// Accept waits for an active end and agrees to its options, unless they are
// out of bounds or approve returns an error. Both ends then learn the reason.
func (l *StressListener) Accept(ctx context.Context, approve func(stress.Options) error) (*Stress, error) {
	s, err := l.awaitProposal(ctx)
	if err != nil {
		return nil, err
	}
	peer := tcpAddrPort(s.control.conn.RemoteAddr()).Addr()
	if err = l.checkProposal(s.Options, peer); err == nil {
		err = approve(s.Options)
	}
	if err == nil {
		err = s.control.checkPeerCarries(s.Options)
	}
	if err == nil {
		err = s.bindTasks(l.host, peer)
	}
	if err = errors.Join(err, s.control.answer(err)); err != nil {
		s.discard()
		return nil, fmt.Errorf("refused the run from %v: %w", peer, err)
	}
	return s, nil
}

// awaitProposal passes over connections that send no whole proposal, such as a script's
// check of the port, and those from addresses that are not allowed.
func (l *StressListener) awaitProposal(ctx context.Context) (*Stress, error) {
	defer l.Close()
	defer context.AfterFunc(ctx, l.Close)()
	for {
		conn, err := l.listener.Accept()
		if err != nil {
			if ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			return nil, fmt.Errorf("waiting for an active end: %w", err)
		}
		s := &Stress{cfg: l.cfg, control: newControl(conn)}
		if l.cfg.Allows(tcpAddrPort(conn.RemoteAddr()).Addr()) && bounded(ctx, conn, proposalTimeout, func() (err error) {
			s.Options, err = s.control.readProposal(stress.FamilyOf(l.host))
			return err
		}) == nil {
			return s, nil
		}
		s.close()
	}
}

func (l *StressListener) checkProposal(o stress.Options, peer netip.Addr) error {
	// Otherwise a client could aim this end's traffic at a third host.
	if o.Active != peer {
		return fmt.Errorf("the options name %v as the active end, but came from %v", o.Active, peer)
	}
	if named := netip.AddrPortFrom(o.Passive, o.Port); named != l.Addr() {
		return fmt.Errorf("the options name %v as the passive end, but reached %v", named, l.Addr())
	}
	return checkOptions(o)
}
