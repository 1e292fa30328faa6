package bridge

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestTableFindsJustWhatItHolds(t *testing.T) {
	type held struct {
		handle uint32
		c      unsafe.Pointer
		object *int
	}
	var table Table[int]
	var live, gone []held
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		if random.IntN(3) > 0 || len(live) == 0 {
			h := held{c: unsafe.Pointer(new(int)), object: new(int)}
			h.handle = table.Add(h.c, h.object)
			live = append(live, h)
			continue
		}
		i := random.IntN(len(live))
		if h := live[i]; !table.Remove(h.handle, h.c) || table.Remove(h.handle, h.c) {
			t.Fatalf("handle %d was not removed just once", h.handle)
		}
		gone, live = append(gone, live[i]), slices.Delete(live, i, i+1)
	}
	for _, h := range live {
		if table.Get(h.handle, h.c) != h.object {
			t.Fatalf("handle %d has lost its object", h.handle)
		}
	}
	for _, h := range append(gone, held{handle: 1 << 30, c: live[0].c}) {
		if table.Get(h.handle, h.c) != nil {
			t.Fatalf("handle %d finds an object that is not its own", h.handle)
		}
	}
	if all := slices.Collect(table.All()); len(all) != len(live) {
		t.Errorf("All yields %d objects, want %d", len(all), len(live))
	}
}

func TestQueueHasATokenForEachEvent(t *testing.T) {
	q, err := NewQueue[int]()
	if err != nil {
		t.Fatal(err)
	}
	defer q.Close()
	var backlogs [2]Backlog[int]
	for i := range 7 {
		q.Push(&backlogs[i%2], i)
	}
	var seen []int
	if last := q.Discard(&backlogs[0], func(i int) bool { seen = append(seen, i); return i == 6 }); !slices.Equal(last, []int{6}) {
		t.Errorf("discarded %v", last)
	}
	if !slices.Equal(seen, []int{0, 2, 4, 6}) {
		t.Errorf("discarding from the even events looked at %v", seen)
	}
	if odd := q.Discard(&backlogs[1], nil); !slices.Equal(odd, []int{1, 3, 5}) {
		t.Errorf("discarded %v", odd)
	}
	if err := unix.SetNonblock(q.FD(), true); err != nil {
		t.Fatal(err)
	}
	var events []int
	for _, err := unix.Read(q.FD(), make([]byte, 8)); err == nil; _, err = unix.Read(q.FD(), make([]byte, 8)) {
		q.Pop(func(i int) { events = append(events, i) })
	}
	if !slices.Equal(events, []int{0, 2, 4}) {
		t.Errorf("the tokens brought the events %v", events)
	}
	if allocations := testing.AllocsPerRun(10, func() { q.Push(&backlogs[0], 7); q.Pop(nil) }); allocations > 0 {
		t.Errorf("an event takes %v allocations", allocations)
	}
	q.Push(&backlogs[1], 8)
	if dropped := q.Close(); !slices.Equal(dropped, []int{8}) || q.Discard(&backlogs[1], nil) != nil {
		t.Errorf("closing dropped %v, or left it in its backlog", dropped)
	}
}

func TestReceiptsHoldUpDestruction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r Receipts
		r.Acknowledge(5) // too many do not count ahead
		r.Expect()
		r.Expect()
		destroyed := false
		go func() {
			r.Await("destroy", "acknowledge")
			destroyed = true
		}()
		for _, want := range []bool{false, true} {
			synctest.Wait()
			r.Acknowledge(1)
			if synctest.Wait(); destroyed != want {
				t.Fatalf("destroyed is %v, want %v", destroyed, want)
			}
		}
	})
}

func TestErrno(t *testing.T) {
	for err, want := range map[error]syscall.Errno{
		nil: 0, syscall.EBUSY: syscall.EBUSY, errors.ErrUnsupported: syscall.EOPNOTSUPP, net.ErrClosed: syscall.EBADF,
		fmt.Errorf("post: %w", syscall.ENOMEM): syscall.ENOMEM, errors.New("other"): syscall.EIO,
	} {
		if got := Errno(err); got != want {
			t.Errorf("Errno(%v) = %v, want %v", err, got, want)
		}
	}
}

func TestReportsAreLimitedForEachCall(t *testing.T) {
	var out strings.Builder
	r := reporter{out: &out}
	t.Setenv("WEFT_LOG", " Off")
	r.report("silenced", errors.New("cause"))
	t.Setenv("WEFT_LOG", "")
	for range 3 * maxLines {
		r.report("looping", errors.New("verbs: cause"))
	}
	r.report("other", errors.New("cause"))
	want := strings.Repeat("weft: looping: cause\n", maxLines-1) +
		"weft: looping: cause (no more will be logged for this call)\nweft: other: cause\n"
	if out.String() != want {
		t.Errorf("logged:\n%swant:\n%s", &out, want)
	}
}

// A stalledWriter takes nothing until it is released.
type stalledWriter struct {
	released chan struct{}
	text     strings.Builder
}

func (w *stalledWriter) Write(p []byte) (int, error) {
	<-w.released
	return w.text.Write(p)
}

func TestQueuedReportsNeverBlock(t *testing.T) {
	t.Setenv("WEFT_LOG", "")
	out := stalledWriter{released: make(chan struct{})}
	r := reporter{out: &out}
	for i := range 3 * maxQueued {
		r.reportLater(strings.Repeat("x", i), errors.New("cause"))
	}
	r.flush(time.Millisecond)
	close(out.released)
	r.flush(time.Minute)
	text := out.text.String()
	if n := strings.Count(text, "cause\n"); n < maxQueued || n > 2*maxQueued || !strings.Contains(text, "more lines were dropped") {
		t.Errorf("%d lines were written, ending in %q", n, text[max(0, len(text)-80):])
	}
}
