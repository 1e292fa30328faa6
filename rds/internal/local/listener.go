package local

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// MaxSenders bounds the local sockets that send to one port at once.
const MaxSenders = 1 << 14

var (
	errClosing        = errors.New("the socket is closing")
	errTooManySenders = fmt.Errorf("the port already has %d senders on this host", MaxSenders)
)

// A Receiver is a bound port, and the rings that lead to it. Its inbox's lock
// guards it, and methods need that lock unless they say otherwise.
type Receiver struct {
	listener  *net.UnixListener
	inbox     *inbox.Inbox
	doorbells *poller.Poller
	allows    func(netip.Addr) bool
	log       *slog.Logger
	running   sync.WaitGroup

	conns map[*net.UnixConn]struct{} // of senders that have no ring yet, or that copy directly
	links map[netip.AddrPort]*link

	// Readers poll only the active links, and the others ring when they have data.
	active []*link
	turn   int // index of the one being read
	burst  int // how much has been read from it in a row
	skips  int
}

// Bind claims addr among the processes of this host. It fails with EADDRINUSE
// if that is taken. Senders wait until Start.
func Bind(addr netip.AddrPort) (*Receiver, error) {
	l, err := shm.Listen(name(addr))
	if err != nil {
		return nil, err
	}
	return &Receiver{listener: l, conns: map[*net.UnixConn]struct{}{}, links: map[netip.AddrPort]*link{}}, nil
}

// Start lets senders in. It needs no lock.
func (r *Receiver) Start(in *inbox.Inbox, doorbells *poller.Poller, allows func(netip.Addr) bool, log *slog.Logger) {
	r.inbox, r.doorbells, r.allows, r.log = in, doorbells, allows, log
	r.running.Go(func() { sock.Serve(r.listener.AcceptUnix, r.accepted) })
}

// Disconnect ends all flows into a closed inbox. The port stays claimed.
func (r *Receiver) Disconnect() {
	for _, l := range r.links {
		l.ring.SetFlags(flagClosed)
		r.remove(l)
	}
}

// Close gives up the port after Disconnect, and waits for the goroutines. It needs no lock.
func (r *Receiver) Close() {
	r.listener.Close()
	r.inbox.Mu.Lock()
	for c := range r.conns {
		_ = c.CloseRead() // its goroutine closes it
	}
	r.conns = nil
	r.inbox.Mu.Unlock()
	r.running.Wait()
}

func (r *Receiver) accepted(c *net.UnixConn) {
	r.inbox.Mu.Lock()
	defer r.inbox.Mu.Unlock()
	if r.conns == nil || len(r.conns) >= 2*MaxSenders {
		c.Close()
		return
	}
	r.conns[c] = struct{}{}
	r.running.Go(func() {
		r.greet(c)
		c.Close()
		r.inbox.Mu.Lock()
		defer r.inbox.Mu.Unlock()
		delete(r.conns, c)
	})
}

func (r *Receiver) greet(c *net.UnixConn) {
	hello := make([]byte, 128)
	_ = c.SetReadDeadline(time.Now().Add(helloTimeout))
	n, err := c.Read(hello)
	if err != nil {
		return // a process that only wanted to know who holds the port
	}
	from, direct, err := parseHello(hello[:n])
	if err == nil {
		err = authenticate(c, from)
	}
	switch {
	case err != nil:
	case !r.allows(from.Addr()):
		err = fmt.Errorf("the receiving socket does not allow peers at %v", from.Addr())
	case direct:
		err = r.invite(c, from)
	default:
		err = r.admit(c, from)
	}
	if err != nil {
		r.log.Debug("local sender refused", "from", from, "cause", err)
		shm.Refuse(c, err)
	}
}

// authenticate checks that the process behind c is the one that has from bound.
func authenticate(c *net.UnixConn, from netip.AddrPort) error {
	if isLocal, err := sock.IsLocal(from.Addr()); !isLocal {
		return cmp.Or(err, fmt.Errorf("%v is not an address of this host", from.Addr()))
	}
	caller, err := shm.Peer(c)
	if err != nil {
		return err
	}
	return CheckHolder(caller, from)
}

func (r *Receiver) admit(c *net.UnixConn, from netip.AddrPort) error {
	// Held throughout, so that the sender sees the right flags from its first datagram.
	r.inbox.Mu.Lock()
	defer r.inbox.Mu.Unlock()
	earlier := r.links[from]
	switch {
	case r.inbox.Closed():
		return errClosing
	case earlier == nil && len(r.links) >= MaxSenders:
		return errTooManySenders
	}
	l := &link{receiver: r, from: from, responder: rdma.Responder{Table: r.inbox.Regions, Peer: from}}
	if err := l.connect(c); err != nil {
		return err
	}
	if earlier != nil {
		// Its sender has given up on what is left, which must not arrive after newer datagrams.
		earlier.spill(inbox.Overshoot)
		r.remove(earlier)
		l.ring.SetFlags(r.flags())
	}
	r.links[from] = l
	return nil
}
