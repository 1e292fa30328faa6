package region

import (
	"errors"
	"math"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
)

func TestAViewOpensOnlyItsOwnBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base := rapid.SampledFrom([]uint64{0, 1 << 20, math.MaxUint64 - 100}).Draw(t, "base")
		v := View{Mem: make([]byte, 100), Addr: base}
		offset := rapid.IntRange(-200, 200).Draw(t, "offset")
		length := rapid.OneOf(rapid.Uint32Range(0, 200), rapid.Uint32()).Draw(t, "length")
		mem, denial := v.Open(0, 0, base+uint64(offset), length)
		if inside := offset >= 0 && offset+int(length) <= 100; inside != (denial == Allowed) {
			t.Fatalf("the denial is %d", denial)
		}
		if len(mem) > 0 && (len(mem) != int(length) || &mem[0] != &v.Mem[offset]) {
			t.Fatal("those are other bytes")
		}
	})
}

func TestATableFindsEveryKeyAsItGrows(t *testing.T) {
	table := NewTable()
	regions := make([]Region, 100*firstSlots)
	for i := range regions {
		if !table.Add(&regions[i]) {
			t.Fatal("the table is full")
		}
		if i%3 == 0 {
			table.Remove(&regions[i])
		}
	}
	for i := range regions {
		if r := &regions[i]; (table.Find(r.Key) == r) != (i%3 != 0) {
			t.Fatalf("region %d is found wrongly", i)
		}
	}
}

func TestCovers(t *testing.T) {
	const maps = "1000-2000 rw-p 0 0:0 0\n2000-3000 r--p 0 0:0 0 /a file\n4000-5000 rw-s 0 0:0 0\n5000-6000 ---p 0 0:0 0\n"
	for _, c := range []struct {
		from, to    uint64
		write, want bool
	}{
		{0x1000, 0x2000, true, true}, {0x1800, 0x3000, false, true}, {0x1800, 0x2001, true, false}, {0x800, 0x1800, false, false},
		{0x2800, 0x4800, false, false}, {0x4000, 0x5001, false, false}, {0x7000, 0x8000, false, false},
	} {
		if got := covers(strings.NewReader(maps), c.from, c.to, c.write); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func FuzzCovers(f *testing.F) {
	f.Add("1000-2000 rw-p\n", uint64(0x1000), uint64(0x2000))
	f.Fuzz(func(t *testing.T, maps string, from, to uint64) {
		if covers(strings.NewReader(maps), from, to, true) && !covers(strings.NewReader(maps), from, to, false) {
			t.Error("writable, but not readable")
		}
	})
}

func TestAllocationsAreZeroAndApart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var live [][]byte
		free := func(i int) {
			if buf := live[i]; buf[0] != byte(len(buf))|1 || buf[len(buf)-1] != buf[0] || Free(buf) != nil || Free(buf) == nil {
				t.Fatalf("%d bytes were overwritten, or cannot be freed just once", len(buf))
			}
			live = slices.Delete(live, i, i+1)
		}
		for _, size := range rapid.SliceOfN(rapid.IntRange(1, 2*minChunk), 1, 30).Draw(t, "sizes") {
			buf, err := Alloc(size)
			if err != nil || len(buf) != size || buf[0] != 0 || buf[size-1] != 0 || Address(buf)%uintptr(os.Getpagesize()) != 0 {
				t.Fatalf("Alloc(%d) is not so many zeroes on a page: %v", size, err)
			}
			buf[0], buf[size-1] = byte(size)|1, byte(size)|1
			if live = append(live, buf); rapid.Bool().Draw(t, "free") {
				free(rapid.IntRange(0, len(live)-1).Draw(t, "which"))
			}
		}
		for len(live) > 0 {
			free(0)
		}
	})
}

// openRoute publishes mem, and returns a route to it from this same process.
func openRoute(t *testing.T, mem []byte) (*Board, *Region, *Route) {
	const gate, ticket, identity = 5, 77, 1234
	board, err := NewBoard(identity)
	arena, arenaErr := ArenaFD()
	ours, theirs, pairErr := sock.Pair()
	if err := errors.Join(err, arenaErr, pairErr); err != nil {
		t.Fatal(err)
	}
	fd, address := board.Share()
	peer, err := NewPeer(PeerConfig{
		BoardFD: fd, ArenaFD: arena, BoardAddress: address, Identity: identity, Lanes: new(Lanes), PID: os.Getpid(), Socket: ours.FD(),
	})
	if err != nil {
		t.Fatal(err)
	}
	r, place := &Region{View: View{Mem: mem, Addr: 1000, Access: provider.RemoteWrite, Domain: 3}, Key: 0xABCDEF01}, Hold(mem)
	board.Publish(r, place)
	board.OpenGate(gate, ticket, provider.RemoteAccess, r.Domain)
	t.Cleanup(func() {
		place.Release()
		peer.Close()
		board.Close()
		ours.Close()
		theirs.Close()
	})
	return board, r, &Route{Peer: peer, Gate: gate, Ticket: ticket}
}

func TestAWithdrawnKeyIsWaitedForAndThenRefused(t *testing.T) {
	mem, _ := Alloc(64)
	board, r, route := openRoute(t, mem)
	if !route.Open(r.Key, provider.RemoteWrite, 1010, 2) || !route.Copy(true, [][]byte{{1}, {2}}, 2) || mem[10] != 1 || mem[11] != 2 {
		t.Fatalf("the Write did not land: %v", mem)
	}
	drain := func(key uint32) error {
		if marks := route.Peer.lanes.Marks(WithKey(key)); marks.Any() {
			return syscall.EBUSY
		}
		return nil
	}
	if err := board.Withdraw(r, drain); err == nil {
		t.Error("a key was withdrawn in the middle of a copy")
	}
	if route.Close(); route.Open(r.Key, provider.RemoteWrite, 1010, 2) {
		t.Error("a key that is being withdrawn still opens")
	}
	if err := board.Withdraw(r, drain); err != nil {
		t.Error(err)
	}
}

func TestARouteChecksEverything(t *testing.T) {
	mem, _ := Alloc(64)
	board, r, route := openRoute(t, mem)
	opens := func(key uint32, need Access, addr uint64, length uint32) bool {
		ok := route.Open(key, need, addr, length)
		if ok {
			route.Close()
		}
		return ok
	}
	const write = provider.RemoteWrite
	if !opens(r.Key, write, 1000, 64) {
		t.Fatal("the whole region does not open")
	}
	if opens(r.Key+1, write, 1000, 1) || opens(r.Key, provider.RemoteRead, 1000, 1) || opens(r.Key, write, 999, 1) || opens(r.Key, write, 1001, 64) {
		t.Error("a wrong key, right or range opens")
	}
	for name, change := range map[string]func(){
		"ticket": func() { board.OpenGate(route.Gate, route.Ticket+1, write, r.Domain) },
		"right":  func() { board.OpenGate(route.Gate, route.Ticket, provider.RemoteRead, r.Domain) },
		"domain": func() { board.OpenGate(route.Gate, route.Ticket, write, r.Domain+1) },
		"state":  func() { board.CloseGate(route.Gate) },
	} {
		if change(); opens(r.Key, write, 1000, 1) {
			t.Errorf("a gate with the wrong %s opens", name)
		}
	}
}
