package socket

import (
	"errors"
	"net/netip"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	patience         = 30 * time.Second
	futexWaitPrivate = 128
)

var (
	hostA = netip.MustParseAddrPort("127.77.21.1:0")
	hostB = netip.MustParseAddrPort("127.77.21.2:0")
)

// A program does for one socket what the shim does.
type program struct {
	*Socket
	t    *testing.T
	fd   int
	addr netip.AddrPort
}

// open chooses a transport, so that the socket congests though its address is a loopback one.
func open(t *testing.T, addr netip.AddrPort) *program {
	t.Helper()
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	s, err := New(new(Shared))
	must(t, err)
	t.Cleanup(func() {
		Finish([]*Socket{s})
		unix.Close(fd)
	})
	must(t, s.SetOption(unix.SOL_RDS, optTransport, intBytes(transportTCP)))
	must(t, s.Bind(fd, sockaddr(addr)))
	return &program{s, t, fd, s.bound.Load().addr}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eachTransport(t *testing.T, test func(t *testing.T, a, b *program)) {
	for name, sharedMemory := range map[string]string{"shm": "on", "tcp": "off"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("WEFT_SHM", sharedMemory)
			test(t, open(t, hostA), open(t, hostB))
		})
	}
}

func message(buf, name []byte) *unix.Msghdr {
	return &unix.Msghdr{
		Name: unsafe.SliceData(name), Namelen: uint32(len(name)),
		Iov: &unix.Iovec{Base: unsafe.SliceData(buf), Len: uint64(len(buf))}, Iovlen: 1,
	}
}

// block reports a lost wake-up as ETIMEDOUT.
func block(w *Wake, call func(*Wait) (int, error)) (int, error) {
	for {
		var wait Wait
		if n, err := call(&wait); !errors.Is(err, ErrWait) {
			return n, err
		}
		timeout := unix.NsecToTimespec(int64(patience))
		_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(w)), futexWaitPrivate, uintptr(wait.Ticket), uintptr(unsafe.Pointer(&timeout)), 0, 0)
		if errno == unix.ETIMEDOUT {
			return 0, errno
		}
	}
}

func (p *program) send(data []byte, dst netip.AddrPort, flags int) error {
	_, err := block(&p.shared.Writers, func(w *Wait) (int, error) { return p.Send(message(data, sockaddr(dst)), flags, w) })
	return err
}

func (p *program) receive(buf []byte, flags int) (int, error) {
	return block(&p.shared.Readers, func(w *Wait) (int, error) { return p.Receive(p.fd, message(buf, nil), flags, w) })
}

// watch returns a function that waits for the socket's next edge.
func (p *program) watch(events uint32) (await func() error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	must(p.t, err)
	p.t.Cleanup(func() { unix.Close(epoll) })
	must(p.t, unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, p.fd, &unix.EpollEvent{Events: events | unix.EPOLLET}))
	p.shared.Pollers.Add(1)
	p.Steer()
	return func() error {
		if n, err := unix.EpollWait(epoll, make([]unix.EpollEvent, 1), int(patience.Milliseconds())); n == 0 && err == nil {
			return unix.ETIMEDOUT
		}
		return nil
	}
}

const streamLength = 3000

func numbered(i int) []byte {
	data := make([]byte, []int{8, 100, 5000, 8, 50000}[i%5])
	native.PutUint64(data, uint64(i))
	return data
}

// stream checks that no wake-up is lost while small buffers fill and congest again and again.
func stream(t *testing.T, send func([]byte) error, receive func([]byte) (int, error)) {
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		for i := range streamLength {
			if err := send(numbered(i)); err != nil {
				t.Errorf("sending datagram %d: %v", i, err)
				return
			}
		}
	})
	buf := make([]byte, 1<<16)
	for i := range streamLength {
		if n, err := receive(buf); err != nil || n != len(numbered(i)) || word(buf, 0) != uint64(i) {
			t.Fatalf("datagram %d: got number %d with %d bytes, %v", i, word(buf, 0), n, err)
		}
		if i%300 == 0 {
			time.Sleep(5 * time.Millisecond)
		}
	}
}

func TestBlockingCallsAreAlwaysWoken(t *testing.T) {
	eachTransport(t, func(t *testing.T, a, b *program) {
		stream(t, func(data []byte) error { return a.send(data, b.addr, 0) }, func(buf []byte) (int, error) { return b.receive(buf, 0) })
		if !b.shared.Unsteered.Load() {
			t.Error("a socket that nobody polls still has its descriptor steered")
		}
	})
}

func TestEveryRefusalIsFollowedByAnEdge(t *testing.T) {
	eachTransport(t, func(t *testing.T, a, b *program) {
		must(t, a.SetOption(unix.SOL_RDS, optCongMonitor, intBytes(1)))
		room, notice, arrival := a.watch(unix.EPOLLOUT), a.watch(unix.EPOLLIN), b.watch(unix.EPOLLIN)
		stream(t, func(data []byte) error {
			for {
				switch err := a.send(data, b.addr, unix.MSG_DONTWAIT); {
				case errors.Is(err, unix.EAGAIN) && room() == nil:
				case errors.Is(err, unix.ENOBUFS) && notice() == nil:
					for err = nil; err == nil; {
						_, err = a.receive(nil, unix.MSG_DONTWAIT)
					}
				default:
					return err
				}
			}
		}, func(buf []byte) (int, error) {
			for {
				if n, err := b.receive(buf, unix.MSG_DONTWAIT); !errors.Is(err, unix.EAGAIN) || arrival() != nil {
					return n, err
				}
			}
		})
	})
}

func TestReadersOfOneSocketEachGetTheirShare(t *testing.T) {
	const readers, share = 4, 500
	eachTransport(t, func(t *testing.T, a, b *program) {
		var all sync.WaitGroup
		defer all.Wait()
		for range readers {
			all.Go(func() {
				for range share {
					if _, err := b.receive(make([]byte, 8), 0); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		for i := range readers * share {
			if must(t, a.send(nil, b.addr, 0)); i%100 == 0 {
				time.Sleep(time.Millisecond)
			}
		}
	})
}

func TestPeekLeavesADatagramFirst(t *testing.T) {
	eachTransport(t, func(t *testing.T, a, b *program) {
		must(t, errors.Join(a.send(numbered(4), b.addr, 0), a.send(numbered(5), b.addr, 0)))
		for _, step := range []struct{ flags, number int }{{unix.MSG_PEEK, 4}, {unix.MSG_PEEK, 4}, {0, 4}, {unix.MSG_PEEK, 5}, {0, 5}} {
			buf := make([]byte, 8)
			n, err := b.receive(buf, step.flags|unix.MSG_TRUNC)
			if err != nil || n != len(numbered(step.number)) || word(buf, 0) != uint64(step.number) {
				t.Fatalf("%+v: got number %d with %d bytes, %v", step, word(buf, 0), n, err)
			}
		}
	})
}

func TestALargerReceiveBufferClearsThePort(t *testing.T) {
	eachTransport(t, func(t *testing.T, a, b *program) {
		must(t, b.SetOption(unix.SOL_SOCKET, unix.SO_RCVBUF, intBytes(0)))
		must(t, a.SetOption(unix.SOL_SOCKET, unix.SO_SNDBUF, intBytes(0)))
		hint := a.watch(unix.EPOLLIN)
		data := make([]byte, 1000)
		for err, end := error(nil), time.Now().Add(patience); !errors.Is(err, unix.ENOBUFS); time.Sleep(time.Millisecond) {
			if time.Now().After(end) {
				t.Fatalf("no ENOBUFS, but %v", err)
			}
			err = a.send(data, b.addr, unix.MSG_DONTWAIT)
		}
		b.bound.Load().hook.SetBuffers(1, 1<<24) // setsockopt could not exceed net.core.rmem_max
		must(t, hint())
		must(t, a.send(data, b.addr, 0))
	})
}

func TestAClosedSocketDeliversAndThenFreesItsAddress(t *testing.T) {
	a, b := open(t, hostA), open(t, hostB)
	must(t, b.SetOption(unix.SOL_SOCKET, unix.SO_RCVBUF, intBytes(0)))
	const count = 100 // they fit the send buffer
	for range count {
		must(t, a.send(make([]byte, 1000), b.addr, 0))
	}
	a.Close()
	for range count {
		_, err := b.receive(nil, 0)
		must(t, err)
	}
	open(t, a.addr)
}

func TestOnlyOneHolderOfADescriptorBindsIt(t *testing.T) {
	a := open(t, hostA)
	other, err := New(new(Shared))
	must(t, err)
	if err := other.Bind(a.fd, sockaddr(hostA)); !errors.Is(err, unix.EINVAL) {
		t.Errorf("bind: %v, want EINVAL", err)
	}
	if _, err := other.Receive(a.fd, message(nil, nil), 0, new(Wait)); !errors.Is(err, unix.EBADF) {
		t.Errorf("receive: %v, want EBADF", err)
	}
}

func TestBadMessagesAreRefused(t *testing.T) {
	a := open(t, hostA)
	for why, c := range map[string]struct {
		spoil func(*unix.Msghdr)
		want  error
	}{
		"no buffer":        {func(m *unix.Msghdr) { m.Iov.Base = nil }, unix.EFAULT},
		"no list":          {func(m *unix.Msghdr) { m.Iov = nil }, unix.EFAULT},
		"too many buffers": {func(m *unix.Msghdr) { m.Iovlen = maxIovecs + 1 }, unix.EMSGSIZE},
		"negative length":  {func(m *unix.Msghdr) { m.Iov.Len = 1 << 63 }, unix.EINVAL},
		"no control":       {func(m *unix.Msghdr) { m.Controllen = 16 }, unix.EFAULT},
		"no destination":   {func(m *unix.Msghdr) { m.Namelen = 0 }, unix.ENOTCONN},
	} {
		m := message(make([]byte, 8), sockaddr(a.addr))
		c.spoil(m)
		if _, err := a.Send(m, 0, new(Wait)); !errors.Is(err, c.want) {
			t.Errorf("%s: %v, want %v", why, err, c.want)
		}
	}
}

func TestDatagramsAllocateNothing(t *testing.T) {
	a := open(t, hostA)
	a.bound.Load().unsteer()
	m, wait := message(make([]byte, 64), sockaddr(a.addr)), new(Wait)
	must(t, a.send(nil, a.addr, 0))
	_, err := a.receive(nil, 0)
	must(t, err)
	if allocations := testing.AllocsPerRun(1000, func() {
		_, sendErr := a.Send(m, 0, wait)
		_, err := a.Receive(a.fd, m, 0, wait)
		must(t, errors.Join(sendErr, err))
	}); allocations > 0 {
		t.Errorf("%v allocations for each", allocations)
	}
}
