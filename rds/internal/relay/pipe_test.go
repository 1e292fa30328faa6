package relay

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/fastcopy"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
)

var noise = func() []byte {
	b := make([]byte, 4*ring.MaxSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func newPipes(t *testing.T) (host, guest *Pipe) {
	hostEnd, guestEnd := newCall(t)
	keep := func(p *Pipe, err error) *Pipe {
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if !p.closed {
				p.Close()
			}
		})
		return p
	}
	defer hostEnd.Close()
	defer guestEnd.Close()
	host = keep(Offer(hostEnd))
	return host, keep(Accept(guestEnd))
}

func receive(t *testing.T, p *Pipe) (all []Message) {
	t.Helper()
	if _, err := p.Receive(func(m Message) error {
		all = append(all, Message{m.Kind, m.ID, slices.Clone(m.Payload)})
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	return all
}

func isRung(p *Pipe, withinMilliseconds int) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(p.FD()), Events: unix.POLLIN}}, withinMilliseconds)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

func TestEachFormOfMessageArrivesEitherWay(t *testing.T) {
	host, guest := newPipes(t)
	for from, to := range map[*Pipe]*Pipe{host: guest, guest: host} {
		from.Send(Bind, 1<<32-1)
		from.SendNumber(Credit, 2, 1<<20)
		from.SendValue(Obstacle, 3, Trouble{somePaths[0], "why"})
		from.Send(Frames, 4, nil, noise[:MaxPayload+1], noise[:2])
		got := receive(t, to)
		var heads [][3]int
		for _, m := range got {
			heads = append(heads, [3]int{int(m.Kind), int(m.ID), len(m.Payload)})
		}
		if want := [][3]int{{int(Frames), 4, MaxPayload}, {int(Frames), 4, 1}, {int(Frames), 4, 2}}; len(got) != 6 || !slices.Equal(heads[3:], want) {
			t.Fatalf("kinds, IDs and lengths are %v", heads)
		}
		var trouble Trouble
		if heads[0] != [3]int{int(Bind), 1<<32 - 1, 0} || got[0].Number() != 0 || got[1].Number() != 1<<20 ||
			got[2].Decode(&trouble) != nil || trouble != (Trouble{somePaths[0], "why"}) {
			t.Fatalf("got %+v", got[:3])
		}
	}
}

func TestOnlyASleeperIsRung(t *testing.T) {
	host, guest := newPipes(t)
	if host.Send(Missed, 1); isRung(guest, 0) || guest.Sleep() {
		t.Fatal("a reader that is awake was rung, or may sleep with a message waiting")
	}
	if receive(t, guest); !guest.Sleep() {
		t.Fatal("a reader with nothing to read may not sleep")
	}
	if host.Send(Missed, 2); !isRung(guest, 0) || guest.Answer() != nil || len(receive(t, guest)) != 1 {
		t.Fatal("a sleeper was not woken to its message")
	}
}

func TestABacklogDrainsByDoorbellsAlone(t *testing.T) {
	host, guest := newPipes(t)
	guest.Sleep()
	if host.Send(Frames, 1, noise); host.Backlog() < len(noise)-ring.MaxSize {
		t.Fatalf("the backlog is %d", host.Backlog())
	}
	var got []byte
	for len(got) < len(noise) {
		if !isRung(host, 0) && !isRung(guest, 0) {
			t.Fatalf("both ends sleep after %d bytes", len(got))
		}
		if err := errors.Join(host.Answer(), guest.Answer()); err != nil {
			t.Fatal(err)
		}
		for !guest.Sleep() {
			for _, m := range receive(t, guest) {
				got = append(got, m.Payload...)
			}
		}
	}
	if !bytes.Equal(got, noise) || host.Backlog() != 0 {
		t.Fatalf("the stream is damaged, or %d bytes still wait", host.Backlog())
	}
}

func TestLongPayloadsArriveIntactThroughTheRingAndTheBacklog(t *testing.T) {
	sizes := []int{fastcopy.MinSize - 1, fastcopy.MinSize, 1, fastcopy.MinSize + 1, fastcopy.MinSize + lineLen - 1, MaxPayload, 3}
	for _, ahead := range []int{0, 2 * ring.MaxSize} {
		host, guest := newPipes(t)
		host.Send(Frames, 0, noise[:ahead])
		for i, size := range sizes {
			host.Send(Body, uint32(i), noise[i:][:size])
		}
		if (host.Backlog() > 0) != (ahead > 0) {
			t.Fatalf("behind %d bytes, the backlog is %d", ahead, host.Backlog())
		}
		var got []Message
		for batch := receive(t, guest); len(batch) > 0 && host.Answer() == nil; batch = receive(t, guest) {
			got = append(got, slices.DeleteFunc(batch, func(m Message) bool { return m.Kind == Frames })...)
		}
		if len(got) != len(sizes) {
			t.Fatalf("behind %d bytes, %d of %d messages arrived", ahead, len(got), len(sizes))
		}
		for i, m := range got {
			if m.Kind != Body || m.ID != uint32(i) || !bytes.Equal(m.Payload, noise[i:][:sizes[i]]) {
				t.Errorf("behind %d bytes, the message of %d is damaged", ahead, sizes[i])
			}
		}
	}
}

func TestOnlyAHostHangsUpAndOnlyPastItsBacklogLimit(t *testing.T) {
	host, guest := newPipes(t)
	sendBehind := func(p *Pipe, backlog int64) error {
		p.backlogBytes.Store(backlog) // a real one would take too much memory
		p.Send(Missed, 1)
		return p.Answer()
	}
	if err := errors.Join(sendBehind(guest, maxBacklog+1), sendBehind(host, maxBacklog)); err != nil {
		t.Fatal(err)
	}
	if err := sendBehind(host, maxBacklog+1); !errors.Is(err, ErrBacklog) || !isRung(host, 0) {
		t.Fatalf("the host got %v, or was not woken to it", err)
	}
	host.Send(Missed, 2) // must not follow the gap
	if err, got := guest.Answer(), receive(t, guest); !errors.Is(err, io.EOF) || len(got) != 1 {
		t.Fatalf("the guest got %v and %+v", err, got)
	}
}

func TestManySendersEachKeepTheirOrder(t *testing.T) {
	const senders = 4
	host, guest := newPipes(t)
	var running sync.WaitGroup
	defer running.Wait()
	defer host.bell.Shut()
	running.Go(func() {
		for isRung(host, -1) {
			if host.Answer() != nil {
				return
			}
		}
	})
	for id := range uint32(senders) {
		running.Go(func() {
			for part := range slices.Chunk(noise, 100<<(3*id)) {
				host.Send(Frames, id, part)
			}
		})
	}
	var got [senders]int
	for total := 0; total < senders*len(noise); {
		if guest.Sleep() && (!isRung(guest, 30_000) || guest.Answer() != nil) {
			t.Fatalf("no wake-up after %v bytes", got)
		}
		for _, m := range receive(t, guest) {
			if !bytes.HasPrefix(noise[got[m.ID]:], m.Payload) {
				t.Fatalf("sender %d's stream is damaged at byte %d", m.ID, got[m.ID])
			}
			got[m.ID], total = got[m.ID]+len(m.Payload), total+len(m.Payload)
		}
	}
}

func TestMessagesOutlastTheirSender(t *testing.T) {
	host, guest := newPipes(t)
	guest.Send(Unbind, 7)
	guest.Close()
	guest.Send(Bind, 8)
	if err, got := host.Answer(), receive(t, host); !errors.Is(err, io.EOF) || len(got) != 1 || got[0].ID != 7 {
		t.Fatalf("got %v and %+v", err, got)
	}
}

func TestAHandlersErrorStopsReceive(t *testing.T) {
	host, guest := newPipes(t)
	guest.Send(Bind, 1)
	guest.Send(Bind, 2)
	_, err := host.Receive(func(Message) error { return ErrMalformed })
	if rest := receive(t, host); !errors.Is(err, ErrMalformed) || len(rest) != 1 || rest[0].ID != 2 {
		t.Fatalf("got %v, and then %+v", err, rest)
	}
}

func TestMemoryOfTheWrongSizeIsRefused(t *testing.T) {
	host, guest := newCall(t)
	segment, err := shm.NewSegment(ringBytes)
	if err != nil {
		t.Fatal(err)
	}
	if err := segment.Offer(host); err != nil {
		t.Fatal(err)
	}
	defer shm.Unmap(segment.Mem)
	if _, err := Accept(guest); !errors.Is(err, ring.ErrCorrupt) {
		t.Fatalf("got %v", err)
	}
}

// The other end sends three sound messages, and then overwrites some of the ring.
func FuzzPipeReceive(f *testing.F) {
	f.Add(uint16(0), []byte{})
	for _, size := range [][]byte{{3, 0, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 0x40}, {0xff, 0xff, 0xff, 0xff}} {
		f.Add(uint16(4), size)
	}
	f.Fuzz(func(t *testing.T, at uint16, scribble []byte) {
		host, guest := newPipes(t)
		guest.Send(Frames, 1, noise[:5], noise[:2000], noise[:40])
		copy(guest.out.Data()[at:], scribble)
		count := 0
		_, err := host.Receive(func(m Message) error {
			if count++; len(m.Payload) > ring.MaxRecord {
				t.Fatalf("a message of %d bytes", len(m.Payload))
			}
			m.Number()
			_ = m.Decode(new(Link))
			return nil
		})
		if err != nil && !errors.Is(err, ErrMalformed) || len(scribble) == 0 && count != 3 {
			t.Fatalf("%d messages, and then %v", count, err)
		}
	})
}
