package shm

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/shm"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds waits that end at once unless something is broken.
const patience = 30 * time.Second

// An end is a hub with one queue pair, which reports what happens to it.
type end struct {
	*Hub
	received chan int // the length of each payload
	resumed  chan struct{}
	broken   chan string
}

func (*end) Enter()                                      {}
func (*end) Leave(*link.Round)                           {}
func (*end) Acknowledge()                                {}
func (*end) ChannelUp()                                  {}
func (*end) TakeSends(*link.Round, *Channel) (int, bool) { return 0, false }
func (e *end) Broken(_ link.Link, cause *link.Break)     { e.broken <- cause.Cause }
func (e *end) Resume()                                   { e.resumed <- struct{}{} }

func (e *end) Receive(_ *link.Round, _ link.Link, _ *link.Packet, payload []byte) {
	e.received <- len(payload)
}

// claimEnd returns an end that does not answer until it is started.
func claimEnd(t *testing.T) *end {
	engine, err := link.NewEngine(slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	e := &end{received: make(chan int, 1000), resumed: make(chan struct{}, 1000), broken: make(chan string, 1)}
	for err = syscall.EADDRINUSE; errors.Is(err, syscall.EADDRINUSE); {
		e.Hub, err = Claim(FirstSlot+100+rand.IntN(400), Config{Engine: engine, Owner: func(uint16) Owner { return e }})
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		e.Close()
		engine.Close()
	})
	return e
}

func startEnd(t *testing.T) *end {
	e := claimEnd(t)
	e.Start()
	return e
}

func next[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		t.Error("nothing came")
	}
	return value
}

func (e *end) attachTo(t *testing.T, peer *end) *Channel {
	c, err := e.Attach(peer.slot, e)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func (e *end) send(t *testing.T, c *Channel, op link.Op, size int) {
	for ok := false; !ok && !t.Failed(); {
		c.Begin()
		if _, ok = c.Reserve(e, &link.Packet{Op: op, Flags: link.First}, size); ok {
			c.Commit()
		}
		if c.End(); !ok {
			next(t, e.resumed)
		}
	}
}

func TestDevicesThatDialEachOtherShareOneChannel(t *testing.T) {
	for range 100 {
		t.Run("", func(t *testing.T) {
			a, b := startEnd(t), startEnd(t)
			var both sync.WaitGroup
			for _, pair := range [][2]*end{{a, b}, {b, a}} {
				both.Go(func() {
					if c, err := pair[0].Attach(pair[1].slot, pair[0]); err == nil {
						pair[0].send(t, c, link.Send, 7)
					}
				})
			}
			both.Wait()
			if next(t, a.received) != 7 || next(t, b.received) != 7 || len(a.snapshot()) != 1 || len(b.snapshot()) != 1 {
				t.Errorf("they have %d and %d channels", len(a.snapshot()), len(b.snapshot()))
			}
		})
	}
}

func TestACorruptRingEndsOnlyItsChannel(t *testing.T) {
	a, b, bystander := startEnd(t), startEnd(t), startEnd(t)
	c, other := a.attachTo(t, b), bystander.attachTo(t, b)
	a.send(t, c, link.Send, 1)
	next(t, b.received)
	b.attachTo(t, a)

	c.Begin()
	c.out.Reserve(shortLen - 1)
	c.out.Publish()
	c.End()
	if cause := next(t, b.broken); !strings.Contains(cause, "corrupted") {
		t.Errorf("the cause is %q", cause)
	}
	next(t, a.broken)
	if bystander.send(t, other, link.Send, 2); next(t, b.received) != 2 {
		t.Error("another channel was harmed")
	}
}

func TestNobodySpeaksForAnotherSlot(t *testing.T) {
	a, b := startEnd(t), startEnd(t)
	unheld := &Hub{slot: a.slot}
	a.Close()
	conn, err := shm.Dial(socketName(b.slot))
	segment, segmentErr := shm.NewSegment(segmentSize)
	if err := errors.Join(err, segmentErr); err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	defer shm.Unmap(segment.Mem)
	defer unix.Close(segment.FD)
	if _, err := unheld.greet(conn, unix.Ucred{}, segment.FD); err != nil {
		t.Fatal(err)
	}
	answer, _, _ := shm.ReceiveFiles(conn)
	if _, admitted := parseGreeting(answer); admitted || len(b.snapshot()) > 0 {
		t.Error("a caller was admitted for a slot that it does not hold")
	}
}

func TestDatagramsToAPeerThatTakesNothingAreDroppedInTime(t *testing.T) {
	a, stopped := startEnd(t), claimEnd(t)
	c := a.Route(stopped.slot)
	for range 10_000 {
		a.send(t, c, link.Datagram, 4096)
	}
	stopped.Start()
	for deadline := time.Now().Add(patience); len(stopped.received) == 0; time.Sleep(time.Millisecond) {
		if a.send(t, c, link.Datagram, 50); time.Now().After(deadline) {
			t.Fatal("datagrams do not flow again")
		}
	}
}

func residentPages(mem []byte) (count int) {
	pages := make([]byte, len(mem)/os.Getpagesize())
	_, _, _ = unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)), uintptr(unsafe.Pointer(&pages[0])))
	for _, page := range pages {
		count += int(page & 1)
	}
	return count
}

func TestAnIdleRingGivesItsPagesBack(t *testing.T) {
	a, b := startEnd(t), startEnd(t)
	c := a.attachTo(t, b)
	const packets = 100
	for range packets {
		a.send(t, c, link.Write, maxPayload)
	}
	if residentPages(c.out.Data()) == 0 {
		t.Fatal("the ring has no pages to give back")
	}
	for range packets {
		next(t, b.received)
	}
	for deadline := time.Now().Add(patience); residentPages(c.out.Data()) > 1; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it still has %d", residentPages(c.out.Data()))
		}
	}
	if a.send(t, c, link.Send, 3); next(t, b.received) != 3 {
		t.Error("the ring no longer works")
	}
}
