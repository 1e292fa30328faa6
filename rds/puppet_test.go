package rds_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"net/rpc"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/rds"
)

// A puppet is a socket that the test drives by RPC, so that one test serves
// whether the socket is in this process or in another.
type puppet struct {
	child // only addr is set if the socket is in this process
	rpc   *rpc.Client
}

// localPuppet binds a socket in this process.
func localPuppet(t *testing.T, addr netip.AddrPort, config rds.Config) *puppet {
	near, far := net.Pipe()
	go servePuppet(far)
	p := &puppet{rpc: rpc.NewClient(near)}
	t.Cleanup(func() { must(t, errors.Join(p.call("Close", 0, nil), p.rpc.Close())) })
	must(t, p.bind(addr, config))
	return p
}

// unboundPuppet starts a process that has no socket yet.
func unboundPuppet(t *testing.T) *puppet {
	cmd, stdin, stdout := spawn(t, "puppet", "", nil)
	return &puppet{child{Cmd: cmd}, rpc.NewClient(duplex{stdout, stdin})}
}

// startPuppet binds a socket in a new process.
func startPuppet(t *testing.T, addr netip.AddrPort, config rds.Config) *puppet {
	t.Helper()
	p := unboundPuppet(t)
	must(t, p.bind(addr, config))
	return p
}

// startNode starts a process that does what `weft node` does.
func startNode(t *testing.T, host netip.Addr, config rds.Config) *puppet {
	t.Helper()
	p := unboundPuppet(t)
	must(t, p.call("ListenNode", binding(netip.AddrPortFrom(host, 0), config), nil))
	return p
}

func (p *puppet) call(method string, args, reply any) error {
	return p.rpc.Call("Puppet."+method, args, reply)
}

// ask returns the reply to a call that must succeed.
func ask[Reply any](t *testing.T, p *puppet, method string, args any) (reply Reply) {
	t.Helper()
	must(t, p.call(method, args, &reply))
	return reply
}

func (p *puppet) bind(addr netip.AddrPort, config rds.Config) error {
	return p.call("Listen", binding(addr, config), &p.addr)
}

// exit ends the puppet's process in good order.
func (p *puppet) exit(t *testing.T) {
	must(t, errors.Join(p.call("Close", 0, nil), p.rpc.Close(), p.Wait()))
}

// hosts reports whether the puppet's process hosts the node of its address.
func (p *puppet) hosts(t *testing.T) bool {
	return nodeIn(ask[inspect.RDS](t, p, "Describe", 0), p.addr.Addr()).Role == "host"
}

// exchange checks that the next datagram each way between c and the puppet is the one sent now.
func (p *puppet) exchange(t *testing.T, c *rds.Conn) {
	t.Helper()
	must(t, p.call("Send", Run{Peer: c.LocalAddrPort(), Size: 100, Count: 1}, nil))
	must(t, sized(100).receive(c, p.addr, 0, 1))
	must(t, sized(100).send(c, p.addr, 0, 1))
	must(t, p.call("Receive", Run{Peer: c.LocalAddrPort(), Size: 100, Count: 1}, nil))
}

// A Binding is an address with those parts of a Config that can be sent to another process.
type Binding struct {
	Addr                      netip.AddrPort
	NoSharedMemory, NoDirect  bool
	SendBuffer, ReceiveBuffer int
	Timeout                   time.Duration
	Paths                     []netip.Addr
	Allow                     []netip.Prefix
}

func binding(addr netip.AddrPort, c rds.Config) Binding {
	return Binding{addr, c.DisableSharedMemory, c.DisableDirectCopy, c.SendBuffer, c.ReceiveBuffer, c.Timeout, c.Paths, c.Allow}
}

func (b Binding) config() rds.Config {
	return rds.Config{
		DisableSharedMemory: b.NoSharedMemory, DisableDirectCopy: b.NoDirect,
		SendBuffer: b.SendBuffer, ReceiveBuffer: b.ReceiveBuffer, Timeout: b.Timeout, Paths: b.Paths, Allow: b.Allow,
	}
}

// A Run is the first Count datagrams of sized(Size), to or from Peer.
type Run struct {
	Peer        netip.AddrPort
	Size, Count int
}

// An Offer asks for a region, with a margin on each side of it.
type Offer struct {
	Size, Skew int // Skew is the region's distance from an aligned address
	Flags      rds.RegionFlags
	Alloc      bool           // the allocator's memory, not the heap's
	Blank      bool           // zeros, not noise
	Sparse     bool           // zeros that take no memory until they are written, and have no model
	To         netip.AddrPort // who is sent the cookie, if anyone
}

const margin = 64

func (o Offer) start() int { return margin + o.Skew }
func (o Offer) total() int { return o.start() + o.Size + margin }

// A Span is part of the memory of an Offer, counted from the start of its first margin.
type Span struct {
	Cookie   rds.Cookie
	From, To int
}

// poison is what an owner puts in memory that it has taken back.
const poison = 0xEE

// A puppeteer is the end of a puppet that has the socket. Its exported methods are the calls.
type puppeteer struct {
	mu     sync.Mutex
	conn   *rds.Conn
	node   *rds.Node
	memory map[rds.Cookie][]byte
	frees  []func() error

	rounds atomic.Int64
	enough atomic.Bool
}

type duplex struct {
	io.Reader
	io.WriteCloser
}

func servePuppet(link io.ReadWriteCloser) {
	server := rpc.NewServer()
	if err := server.RegisterName("Puppet", &puppeteer{memory: map[rds.Cookie][]byte{}}); err != nil {
		panic(err)
	}
	server.ServeConn(link)
}

func runPuppet() { servePuppet(duplex{os.Stdin, os.Stdout}) }

func (p *puppeteer) socket() *rds.Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.conn
}

func (p *puppeteer) lent(cookie rds.Cookie) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.memory[cookie]
}

func (p *puppeteer) Listen(b Binding, bound *netip.AddrPort) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn, err = b.config().Listen(b.Addr.String()); err != nil {
		return err
	}
	*bound = p.conn.LocalAddrPort()
	return p.conn.SetDeadline(time.Now().Add(patience))
}

func (p *puppeteer) ListenNode(b Binding, _ *int) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.node, err = b.config().ListenNode(b.Addr.Addr().String())
	return err
}

// Close fails if closing the socket leaves any of the allocator's memory registered.
func (p *puppeteer) Close(int, *int) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != nil {
		abort(p.conn)
	}
	if p.node != nil {
		err = p.node.Close()
	}
	for _, free := range p.frees {
		err = errors.Join(err, free())
	}
	p.frees = nil
	return err
}

func (*puppeteer) Describe(_ int, self *inspect.RDS) error {
	*self = describeSelf()
	return nil
}

func (p *puppeteer) Send(r Run, _ *int) error {
	return sized(r.Size).send(p.socket(), r.Peer, 0, r.Count)
}

func (p *puppeteer) Receive(r Run, _ *int) error {
	return sized(r.Size).receive(p.socket(), r.Peer, 0, r.Count)
}

func (p *puppeteer) Read(_ int, datagram *[]byte) error {
	buf := make([]byte, 1<<10)
	n, _, err := p.socket().ReadFromAddrPort(buf)
	*datagram = buf[:n]
	return err
}

func (p *puppeteer) Ping(host netip.Addr, rtt *time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	*rtt, err = p.socket().Ping(ctx, host)
	return err
}

func (p *puppeteer) Lend(o Offer, cookie *rds.Cookie) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var mem []byte
	switch {
	case o.Alloc:
		mem, err = rds.Alloc(o.total())
		p.frees = append(p.frees, func() error { return rds.Free(mem) })
	case o.Sparse:
		mem, err = unix.Mmap(-1, 0, o.total(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
		p.frees = append(p.frees, func() error { return unix.Munmap(mem) })
	default:
		mem = make([]byte, o.total())
	}
	if err != nil {
		return err
	}
	if !o.Blank && !o.Sparse {
		fillWithNoise(mem, 0)
	}
	if region := mem[o.start():][:o.Size]; o.To.IsValid() {
		*cookie, err = p.conn.WriteRegion(nil, o.To, region, o.Flags)
	} else {
		*cookie, err = p.conn.Register(region, o.Flags)
	}
	p.memory[*cookie] = mem
	return err
}

func (p *puppeteer) Peek(s Span, contents *[]byte) error {
	*contents = bytes.Clone(p.lent(s.Cookie)[s.From:s.To])
	return nil
}

func (p *puppeteer) Release(cookie rds.Cookie, wasLive *bool) error {
	for {
		switch err := p.socket().Release(cookie); {
		case errors.Is(err, syscall.EBUSY): // the copying process has not been given a CPU
		case errors.Is(err, rds.ErrBadCookie):
			return nil
		default:
			*wasLive = true
			return err
		}
	}
}

// The calls below take two steps with no pause between, in which a transfer that is late could hide.

func (p *puppeteer) ReadAndPeek(s Span, contents *[]byte) error {
	return errors.Join(p.Read(0, new([]byte)), p.Peek(s, contents))
}

func (p *puppeteer) ReadAndPoison(cookie rds.Cookie, _ *int) error {
	defer p.poison(cookie)
	return p.Read(0, new([]byte))
}

func (p *puppeteer) ReleaseAndPoison(cookie rds.Cookie, wasLive *bool) error {
	defer p.poison(cookie)
	return p.Release(cookie, wasLive)
}

// poison works from the end, so as to meet any copy that is still under way.
func (p *puppeteer) poison(cookie rds.Cookie) {
	page := bytes.Repeat([]byte{poison}, 4096)
	for mem := p.lent(cookie); len(mem) > 0; {
		rest := max(0, len(mem)-len(page))
		copy(mem[rest:], page)
		mem = mem[:rest]
	}
}
