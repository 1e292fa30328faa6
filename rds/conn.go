package rds

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/local"
	"github.com/weft-rdma/weft/rds/internal/node"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// A Conn is an RDS socket. It is safe for concurrent use.
type Conn struct {
	addr   Addr
	config Config
	node   *node.Node

	closing      context.Context // ends when Close is called
	startClosing context.CancelFunc
	closed       context.Context // ends once no flow is left
	endClosing   context.CancelFunc

	regions *rdma.Table

	readGate gate
	inbox    *inbox.Inbox
	rings    *local.Receiver // guarded by the inbox's lock
	waiting  waitingReader
	sources  sourceCache

	writeGate gate
	flows     flowTable
	openMu    sync.Mutex     // held to open a flow; taken before any flow's lock
	running   sync.WaitGroup // calls that use the node, and the goroutines of local flows; added to under openMu
}

var _ net.PacketConn = (*Conn)(nil)

// A Message is one datagram of a batch.
type Message struct {
	Buf    []byte         // the datagram to write, or the room to read one into
	N      int            // set to the number of bytes written or read
	Addr   netip.AddrPort // the destination to write to, or set to the source
	Cookie Cookie         // set to the one that came with the datagram, or 0; a write ignores it
}

// internalMessages views a batch as the transports' type, which must have the same fields for this to compile.
func internalMessages(messages []Message) []inbox.Message {
	return unsafe.Slice((*inbox.Message)(unsafe.SliceData(messages)), len(messages))
}

func newConn(cfg Config, addr netip.AddrPort, rings *local.Receiver, n *node.Node) *Conn {
	c := &Conn{addr: Addr{addr}, config: cfg, rings: rings, node: n, regions: rdma.NewTable(!cfg.DisableDirectCopy)}
	c.inbox = inbox.New(cfg.ReceiveBuffer, func() {
		rings.CongestionChanged()
		c.node.PortChanged(addr.Port())
	})
	c.inbox.Regions = c.regions
	c.closed, c.endClosing = context.WithCancel(context.Background())
	c.readGate.wake, c.writeGate.wake = c.inbox.Interrupt, c.wakeWriters
	c.closing, c.startClosing = context.WithCancel(context.Background())
	c.flows.init()
	rings.Start(c.inbox, n.Poller(), n.Allows, cfg.Logger.With("socket", addr))
	c.node.Bind(addr.Port(), c.inbox)
	process.add(c, cfg.Logger)
	return c
}

// LocalAddr returns the socket's [Addr].
func (c *Conn) LocalAddr() net.Addr { return c.addr }

// LocalAddrPort returns the socket's address.
func (c *Conn) LocalAddrPort() netip.AddrPort { return c.addr.AddrPort }

// SetDeadline sets the deadline of both reads and writes.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline makes reads fail from t on, including those that are waiting.
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.opError("set", netip.AddrPort{}, c.readGate.setDeadline(t))
}

// SetWriteDeadline makes writes fail from t on, including those that are
// waiting. A write that fails has sent nothing, and earlier ones are unaffected.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.opError("set", netip.AddrPort{}, c.writeGate.setDeadline(t))
}

// Close stops receiving, releases every cookie, ends the calls that are waiting, and then waits as
// [Conn.Flush] does and returns the same errors. That takes as long as the
// slowest reader does; [Conn.Shutdown] sets a limit.
func (c *Conn) Close() error { return c.Shutdown(context.Background()) }

// Shutdown is [Conn.Close], except that it stops waiting when ctx ends. What is
// undelivered then is returned as a [DeliveryError] for each destination.
func (c *Conn) Shutdown(ctx context.Context) error {
	c.openMu.Lock()
	first := c.writeGate.close()
	c.openMu.Unlock()
	if !first {
		return c.opError("close", netip.AddrPort{}, net.ErrClosed)
	}
	c.startClosing()
	_ = c.Cancel(c.addr.AddrPort) // what it sent to itself would only join the queue that goes next
	c.stopReceiving()
	stuck := c.regions.Close()

	failed, _ := c.awaitDelivery(ctx)
	c.flows.givingUp.Store(true)
	for _, f := range c.flows.all() {
		f.Mu.Lock()
		f.Transport.Abandon(cmp.Or(context.Cause(ctx), net.ErrClosed))
		f.Mu.Unlock()
	}
	err := errors.Join(append(c.flows.takeReports(failed), c.flows.completions.unreadRefusal(), stuck)...)
	c.endClosing()

	c.running.Wait()
	process.remove(c)
	receivedByClosedSockets.Add(c.inbox.Reads)
	c.node.Forget(c.addr.Port())
	c.rings.Close()
	c.node.Release(false)
	return c.opError("close", netip.AddrPort{}, err)
}

// stopReceiving comes before waiting for delivery, or two sockets that close
// while they congest each other would wait for ever.
func (c *Conn) stopReceiving() {
	c.readGate.close()
	c.inbox.Mu.Lock()
	c.rings.Disconnect()
	c.inbox.Close()
	c.inbox.Mu.Unlock()
	c.node.Unbind(c.addr.Port())
}

// Ping returns how long the node of addr, Weft's or Linux's, took to answer. It
// keeps trying until ctx ends or [Config.Timeout] has passed. The first ping to
// another host includes the time to connect.
func (c *Conn) Ping(ctx context.Context, addr netip.Addr) (time.Duration, error) {
	addr = addr.Unmap()
	rtt, err := c.ping(ctx, addr)
	return rtt, c.opError("ping", netip.AddrPortFrom(addr, 0), err)
}

// enter counts a call in running, unless the socket is closing.
func (c *Conn) enter() bool {
	c.openMu.Lock()
	defer c.openMu.Unlock()
	if c.writeGate.isClosed() {
		return false
	}
	c.running.Add(1)
	return true
}

func (c *Conn) ping(ctx context.Context, addr netip.Addr) (time.Duration, error) {
	if !c.enter() {
		return 0, net.ErrClosed
	}
	defer c.running.Done()

	sharedMemory, err := c.route(addr)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.closing, func() { cancel(net.ErrClosed) })()
	start := time.Now()
	if sharedMemory {
		err = local.Ping(ctx, addr, c.config.Timeout)
	} else {
		err = c.node.Ping(ctx, c.addr.Port(), addr, c.config.Timeout)
	}
	if err != nil {
		return 0, err
	}
	return time.Since(start), nil
}

// route reports whether ip is reached through shared memory rather than TCP.
func (c *Conn) route(ip netip.Addr) (sharedMemory bool, err error) {
	own := c.addr.Addr()
	if ip == own {
		return true, nil
	}
	if err := checkUnicast(ip); err != nil {
		return false, err
	}
	if ip.Is4() != own.Is4() {
		return false, explain(syscall.EAFNOSUPPORT, "a socket bound to %v cannot reach %v; bind to an address of that IP version", own, ip)
	}
	if !c.node.Allows(ip) {
		return false, explain(syscall.EACCES, "%v is not among the peers that this address allows", ip)
	}
	isLocal, err := sock.IsLocal(ip)
	if err == nil && !isLocal && own.IsLoopback() {
		err = explain(syscall.ENETUNREACH, "a socket bound to %v cannot reach other hosts; bind to an address that %v can reach", own, ip)
	}
	return isLocal && !c.config.DisableSharedMemory, err
}
