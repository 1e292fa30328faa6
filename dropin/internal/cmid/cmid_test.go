package cmid

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

var anyPort = netip.MustParseAddrPort("127.0.0.1:0")

// A program is a device with one channel.
type program struct {
	*testing.T
	pd      *verbs.PD
	cq      *verbs.CQ
	channel *Channel
}

// An end is an identifier and its Owner.
type end struct {
	*ID
	managed, own *verbs.QP
}

func (e *end) QP() *verbs.QP           { return e.managed }
func (e *end) FindQP(uint32) *verbs.QP { return e.own }
func (*end) ShowRoute(Route)           {}
func (e *end) ForgetQP()               { e.managed = nil }
func (*end) ShowQPState()              {}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newProgram(t *testing.T, config verbs.Config) *program {
	device := must(config.Open(""))
	p := &program{t, must(device.NewPD()), must(device.NewCQ(1024)), must(NewChannel())}
	t.Cleanup(func() {
		p.channel.Close()
		p.ok(errors.Join(p.cq.Close(), p.pd.Close(), device.Close()))
	})
	return p
}

func (p *program) ok(err error) {
	if p.Helper(); err != nil {
		p.Fatal(err)
	}
}

func (p *program) adopt(id *ID) *end {
	e := &end{ID: id}
	id.Owner = e
	p.Cleanup(id.Destroy)
	return e
}

func (p *program) newEnd() *end { return p.adopt(New(p.pd.Device(), p.channel, provider.SpaceTCP)) }

func (p *program) newQP() *verbs.QP {
	qp := must(p.pd.NewQP(verbs.QPConfig{SendCQ: p.cq}))
	p.Cleanup(func() { _ = qp.Close() })
	return qp
}

func (p *program) withQP(e *end) *end {
	e.managed = p.newQP()
	p.ok(e.Prepare(e.managed))
	return e
}

func (p *program) next(want Kind) (event Event) {
	p.Helper()
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.channel.FD()), Events: unix.POLLIN}}, 100); n != 1 {
			continue
		}
		must(unix.Read(p.channel.FD(), make([]byte, 8)))
		p.ok(p.channel.Take(func(e *Event) { event = *e }))
		if event.Kind == want {
			return event
		} else if event.Kind != TimewaitExit {
			break
		}
	}
	p.Fatalf("got event %d with status %d, want %d", event.Kind, event.Status, want)
	return event
}

func (p *program) listen() netip.AddrPort {
	e := p.newEnd()
	p.ok(errors.Join(e.Bind(anyPort), e.Listen()))
	return e.Route().Local
}

func (p *program) resolve(to netip.AddrPort) *end {
	e := p.newEnd()
	p.ok(errors.Join(e.ResolveAddr(netip.AddrPort{}, to), e.ResolveRoute()))
	p.next(AddrResolved)
	p.next(RouteResolved)
	return e
}

func (p *program) request() *end { return p.adopt(p.next(ConnectRequest).ID) }

func (p *program) modify(e *end, to verbs.State) {
	p.Helper()
	attr, mask, err := e.QPAttr(to)
	p.ok(errors.Join(err, e.own.Modify(attr, mask)))
}

func (p *program) completes() {
	p.Helper()
	p.ok(must(p.cq.Next(p.Context())).Err)
}

func eachLink(t *testing.T, test func(server, client *program)) {
	for name, config := range map[string]verbs.Config{"shm": {}, "tcp": {DisableSharedMemory: true}} {
		t.Run(name, func(t *testing.T) { test(newProgram(t, config), newProgram(t, config)) })
	}
}

func TestASendThatIsPostedOnAcceptingWaitsForTheDialler(t *testing.T) {
	eachLink(t, func(server, client *program) {
		c := client.resolve(server.listen())
		c.own = client.newQP()
		client.ok(c.Connect(&Params{QPN: c.own.Num()}))
		s := server.withQP(server.request())
		server.ok(errors.Join(s.Accept(nil), s.managed.PostSend(verbs.SendWR{})))

		client.next(ConnectResponse)
		client.modify(c, verbs.StateInit)
		client.modify(c, verbs.StateRTR)
		client.ok(errors.Join(c.own.PostRecv(verbs.RecvWR{}), c.Establish()))
		server.next(Established)
		server.completes()
		client.completes()

		// The agreed PSN outlasts a late move to RTS.
		client.modify(c, verbs.StateRTS)
		client.ok(errors.Join(s.managed.PostRecv(verbs.RecvWR{}), c.own.PostSend(verbs.SendWR{})))
		client.completes()
	})
}

func TestDisconnectedWaitsAWhileForCompletionsToBePolled(t *testing.T) {
	eachLink(t, func(server, client *program) {
		c := client.withQP(client.resolve(server.listen()))
		client.ok(c.Connect(nil))
		s := server.withQP(server.request())
		server.ok(errors.Join(s.managed.PostRecv(verbs.RecvWR{}), s.Accept(nil)))
		server.next(Established)
		client.next(Established)
		client.ok(c.managed.PostSend(verbs.SendWR{}))
		client.completes()
		start := time.Now()
		must(c.Disconnect())
		if server.next(Disconnected); time.Since(start) < lastLook {
			server.Errorf("it came after %v", time.Since(start))
		}
		server.completes()
	})
}

func TestAnEndWithoutAQueuePairCannotMeetOneWith(t *testing.T) {
	server, client := newProgram(t, verbs.Config{}), newProgram(t, verbs.Config{})
	client.ok(client.withQP(client.resolve(server.listen())).Connect(nil))
	server.ok(server.request().Accept(&Params{}))
	server.next(Rejected)
	if status := client.next(ConnectError).Status; status != -int(syscall.EINVAL) {
		t.Errorf("the status is %d", status)
	}
}

func TestAQueuePairThatIsNeverConnectedFailsItsSends(t *testing.T) {
	t.Parallel()
	p := newProgram(t, verbs.Config{})
	qp := p.newQP()
	attr := qp.AttrFor(verbs.Endpoint{QPN: provider.ManagedQPN})
	attr.Timeout = 1
	p.ok(errors.Join(qp.BringUp(attr), qp.PostSend(verbs.SendWR{})))
	if wc, _ := p.cq.Next(t.Context()); wc.Status != verbs.StatusRetryExceeded {
		t.Errorf("got %v", wc.Err)
	}
}

func TestPackageCMKeepsItsOwnRNRRetry(t *testing.T) {
	server := newProgram(t, verbs.Config{})
	address := server.listen().String()
	dialled := make(chan *cm.Conn)
	go func() { dialled <- must(cm.Dial(t.Context(), address, cm.Params{RNRRetry: 2})) }()
	s := server.withQP(server.request())
	server.ok(s.Accept(&Params{RNRRetry: 1}))
	server.next(Established)
	conn := <-dialled
	defer conn.Close()
	if theirs, ours := conn.QP.Attr().RNRRetry, s.managed.Attr().RNRRetry; theirs != 2 || ours != verbs.RNRRetryForever {
		t.Errorf("the dialler retries %d times, and the listener %d", theirs, ours)
	}
}

func TestARequestToAPortThatNeverListensIsRefused(t *testing.T) {
	t.Parallel()
	p := newProgram(t, verbs.Config{})
	silent := p.newEnd()
	p.ok(silent.Bind(anyPort))
	p.ok(p.withQP(p.resolve(silent.Route().Local)).Connect(nil))
	if status := p.next(Rejected).Status; status != RejectedNoListener {
		t.Errorf("the status is %d", status)
	}
}

func TestNobodyListeningIsReportedOnlyAfterRedialling(t *testing.T) {
	p := newProgram(t, verbs.Config{})
	closed := p.newEnd()
	p.ok(errors.Join(closed.SetReuseAddr(true), closed.Bind(anyPort))) // so that it is only reserved
	start := time.Now()
	p.ok(p.withQP(p.resolve(closed.Route().Local)).Connect(nil))
	if status := p.next(Rejected).Status; status != RejectedNoListener || time.Since(start) < lastRedial {
		t.Errorf("status %d came after %v", status, time.Since(start))
	}
}

func TestDestroyingAtAnyMomentLeavesNoDescriptor(t *testing.T) {
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	eachLink(t, func(server, client *program) {
		address := server.listen()
		before := descriptors()
		for round := range 100 {
			c := client.withQP(client.resolve(address))
			client.ok(c.Connect(nil))
			s := server.withQP(server.request())
			var both sync.WaitGroup
			both.Go(func() { time.Sleep(time.Duration(round%10) * 40 * time.Microsecond); c.Destroy() })
			server.ok(s.Accept(nil))
			time.Sleep(time.Duration(round/10) * 40 * time.Microsecond)
			s.Destroy()
			both.Wait()
		}
		const channelAndReserve = 2*3 + 1
		for deadline := time.Now().Add(20 * time.Second); descriptors() > before+channelAndReserve; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				server.Fatalf("%d descriptors have become %d", before, descriptors())
			}
		}
	})
}
