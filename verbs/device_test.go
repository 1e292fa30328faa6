package verbs_test

import (
	"io"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

func TestOpenNamesWhatIsWrong(tt *testing.T) {
	t := rig.New(tt, rig.Target{})
	t.WantError(rig.ErrOf(verbs.Open("mlx9_9")), syscall.ENODEV, "mlx9_9", verbs.DefaultDevice)
	t.WantText(rig.ErrOf(verbs.Config{Addr: "no such interface"}.Open("")), "no such interface")
	t.WantText(rig.ErrOf(verbs.Config{MPARevision: 3}.Open("")), "revision")
}

func TestAddrChoosesTheGID(tt *testing.T) {
	for addr, want := range map[string]string{"127.3.2.1": "127.3.2.1", "::1": "::1", "127.0.0.0/8": "127.0.0.1", "lo": "127.0.0.1"} {
		for _, target := range eachLink {
			target.Name, target.Config.Addr = target.Name+" at "+addr, addr
			rig.OnEach(tt, []rig.Target{target}, func(t *rig.T) {
				for _, kind := range []verbs.QPType{verbs.RC, verbs.UD} {
					a, b := t.Pair(verbs.QPConfig{Type: kind})
					t.Want(a.QP.Endpoint().GID.Addr() == netip.MustParseAddr(want), "the endpoint is %v", a.QP.Endpoint())
					a.Reaches(b)
					b.Reaches(a)
					t.Want(kind == verbs.UD || a.QP.Link() == target.Link, "the link is %q", a.QP.Link())
				}
			})
		}
	}
}

func TestTheEnvironmentSetsTheDefaults(tt *testing.T) {
	for variable, link := range map[string]string{"WEFT_SHM": "iwarp", "WEFT_DIRECT": "shm"} {
		tt.Run(variable, func(tt *testing.T) {
			tt.Setenv(variable, "off")
			t := rig.New(tt, rig.SharedMemory)
			a, b := t.RC()
			a.Reaches(b)
			a.Do(b.Buffer(mib).Request(verbs.OpWrite, 0, a.Buffer(mib).All()))
			counters := a.Device.Counters()
			t.Want(a.QP.Link() == link && counters.CrossProcessCopies == 0, "the link is %q, with counters %+v", a.QP.Link(), counters)
		})
	}
}

// resources counts this process's descriptors, and its mappings of shared memory.
func resources(t *rig.T) (descriptors, mappings int) {
	maps, err := os.ReadFile("/proc/self/maps")
	t.Must(err)
	for line := range strings.Lines(string(maps)) {
		if strings.HasSuffix(strings.Fields(line)[1], "s") {
			mappings++
		}
	}
	return t.Descriptors(), mappings
}

// staysFlat checks that a second run of work leaves no more resources than the first did.
func staysFlat(t *rig.T, work func()) {
	t.Helper()
	work()
	descriptors, mappings := resources(t)
	work()
	t.Eventually("descriptors and mappings are as before", func() bool {
		open, mapped := resources(t)
		return open <= descriptors && mapped <= mappings
	})
}

func TestClosedDevicesLeaveNothingBehind(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		others := goleak.IgnoreCurrent()
		staysFlat(t, func() {
			t.Run("use", func(t *rig.T) {
				for range 10 {
					a, b := t.RC()
					a.Reaches(b)
					a.Do(b.Buffer(mib).Request(verbs.OpWrite, 0, a.Buffer(mib).All()))
					b.Post(verbs.SendWR{}) // left waiting for a receive
				}
			})
		})
		t.Must(goleak.Find(others))
	})
}

func TestALongLivedDeviceForgetsItsPeers(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		server := t.Host()
		cq, local := server.CQ(8), server.Buffer(kib)
		staysFlat(t, func() {
			for range 20 {
				a := server.End(verbs.QPConfig{SendCQ: cq, RecvCQ: cq})
				t.Run("visit", func(t *rig.T) {
					b := t.Host().End(verbs.QPConfig{})
					t.Connect(a, b)
					a.Do(b.Buffer(kib).Request(verbs.OpWrite, 0, local.All()))
				})
				t.Must(a.QP.Close())
			}
		})
	})
}

func TestADeviceMakesAsManyObjectsAsItAdvertises(tt *testing.T) {
	t := rig.New(tt, rig.SharedMemory)
	h := t.Host()
	limits, cq := h.Device.Attr(), h.CQ(1)
	small := verbs.QPConfig{SendCQ: cq, Cap: verbs.QPCap{SendWR: 1, RecvWR: 1}}
	exhaust(t, limits.MaxPD-1, h.Device.NewPD)
	exhaust(t, limits.MaxQP, func() (*verbs.QP, error) { return h.PD.NewQP(small) })
	exhaust(t, limits.MaxMR, func() (*verbs.MW, error) { return h.PD.NewMW(verbs.MWType1) })
}

// exhaust makes the objects that there is room for, and checks that only closing one makes more room.
func exhaust[Object io.Closer](t *rig.T, room int, create func() (Object, error)) {
	objects := make([]Object, room)
	var err error
	for i := range objects {
		objects[i], err = create()
		t.Must(err)
	}
	t.WantError(rig.ErrOf(create()), verbs.ErrQueueFull, "limit")
	t.Must(objects[room/2].Close())
	objects[room/2], err = create()
	t.Must(err)
	for _, object := range objects {
		t.Must(object.Close())
	}
}

func TestTheFirstDatagramWithinAProcessLeavesAsItIsPosted(tt *testing.T) {
	rig.OnEach(tt, eachLink, func(t *rig.T) {
		a, b := t.Pair(verbs.QPConfig{Type: verbs.UD})
		a.Post(a.SendTo(b, nil))
		n, err := a.SendCQ.Poll(make([]verbs.WC, 1))
		t.Want(n == 1, "polling found %d completions, with error %v", n, err)
	})
}
