package cli

import (
	"encoding/json"
	"net/netip"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/perf"
)

const hostile = "a\x1b[2J\u009b\u202e\x7f\n\t\U000e0041é"

func wantPrintable(t *testing.T, output string) {
	t.Helper()
	if i := strings.IndexAny(output, "\x1b\u009b\u202e\x7f\t\U000e0041"); i >= 0 {
		t.Errorf("byte %d of %q is not escaped", i, output)
	}
}

func TestJSONEscapesWithoutChangingTheValue(t *testing.T) {
	var out strings.Builder
	var got string
	if err := printJSON(&out, hostile); err != nil || json.Unmarshal([]byte(out.String()), &got) != nil || got != hostile {
		t.Errorf("printed %q, %v", out.String(), err)
	}
	wantPrintable(t, out.String())
}

func TestInfoTables(t *testing.T) {
	local, remote := netip.MustParseAddrPort("192.0.2.1:4000"), netip.MustParseAddrPort("192.0.2.2:5000")
	processes := []inspect.Process{
		{PID: 7, Command: hostile, RDS: inspect.RDS{
			Counters: map[string]uint64{"sent": 2, hostile: 1},
			Sockets: []inspect.Socket{{
				Addr: local, SendBuffer: 10, ReceiveBuffer: 20, QueuedDatagrams: 3, QueuedBytes: 30, Congested: true, Regions: 12,
				Flows: []inspect.Flow{{Dst: remote, Transport: "tcp", Open: true, Accepted: 9, Unsent: 4, Unacknowledged: 5, QueuedBytes: 90}},
			}},
			Connections: []inspect.Connection{{Local: local, Remote: remote, Peer: remote.Addr(), State: "up", Dialect: "linux", Sent: 5, Received: 6, Connects: 1, LastError: hostile}},
		}},
		{PID: 8, RDS: inspect.RDS{Counters: map[string]uint64{"sent": 3}}},
	}
	var out strings.Builder
	if err := printTables(&out, infoTables, processes); err != nil {
		t.Fatal(err)
	}
	wantPrintable(t, out.String())
	const escaped, flow = `a\x1b[2J\u009b\u202e\x7f\n\t\U000e0041é`, "192.0.2.1 4000 192.0.2.2 5000 "
	var rows []string
	for line := range strings.Lines(out.String()) {
		rows = append(rows, oneLine(line))
	}
	for _, want := range []string{
		flow + "up linux 1 192.0.2.2 no 0 - " + escaped,
		"sent 5",
		"192.0.2.1 4000 0.0.0.0 0 10 20 0 1 7 " + escaped,
		"192.0.2.1 192.0.2.2 0 6 7 --C-",
		flow + "tcp open 9 90",
		"192.0.2.1 4000 3 30",
		"192.0.2.1 4000 12",
		flow + "4",
		flow + "5",
	} {
		if !slices.Contains(rows, want) {
			t.Errorf("no row %q in:\n%s", want, &out)
		}
	}
}

func TestInfoShowsEachConnectionOnce(t *testing.T) {
	own, spare := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddrPort("198.51.100.1:40000")
	process := func(pid int, role string) inspect.Process {
		return inspect.Process{PID: pid, Command: "db", RDS: inspect.RDS{
			Nodes: []inspect.Node{{Addr: own, Role: role, TLS: true, Paths: []netip.Addr{spare.Addr()}, Allow: []netip.Prefix{netip.PrefixFrom(own, 32)}}},
			Connections: []inspect.Connection{{
				Local: spare, Remote: netip.MustParseAddrPort("198.51.100.2:16385"), Peer: own.Next(),
				State: "up", TLS: true, Relayed: role != "host", Connects: uint64(pid), Sent: map[string]uint64{"attached": 10}[role],
			}},
		}}
	}
	guests := []inspect.Process{process(1, "attached"), process(2, "attached")}
	for connects, processes := range map[string][]inspect.Process{"1": guests, "3": append(guests, process(3, "host"))} {
		var out strings.Builder
		if err := printTables(&out, infoTables, processes); err != nil {
			t.Fatal(err)
		}
		for _, once := range []string{
			"16385", "16385 up - " + connects + " 192.0.2.2 yes", "192.0.2.1 192.0.2.2 0 21 1 --C-", "192.0.2.1 attached 0 yes 198.51.100.1 192.0.2.1/32 2 db",
		} {
			if strings.Count(oneLine(out.String()), once) != 1 {
				t.Errorf("want %q once in:\n%s", once, &out)
			}
		}
	}
}

func TestIntervalTakesSecondsOrAUnit(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"2": 2 * time.Second, ".5": time.Second / 2, "0": 0, "10msec": 10 * time.Millisecond, "7usec": 7 * time.Microsecond, "1m0s": time.Minute,
	} {
		var got interval
		if err := got.Set(text); err != nil || time.Duration(got) != want {
			t.Errorf("%q: %v, %v; want %v", text, &got, err, want)
		}
	}
	for _, text := range []string{"", "-1", "soon", "NaN"} {
		if new(interval).Set(text) == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestSourceAddress(t *testing.T) {
	dst := netip.MustParseAddr("127.0.0.1")
	t.Setenv("WEFT_SHM", "on")
	for text, want := range map[string]string{"": "127.0.0.1:0", "127.0.0.9": "127.0.0.9:0", "127.0.0.9:5000": "127.0.0.9:5000"} {
		if got, err := resolveSource(text, dst); got.String() != want || err != nil {
			t.Errorf("%q: %v, %v; want %s", text, got, err, want)
		}
	}
	t.Setenv("WEFT_SHM", "off")
	if got, err := resolveSource("", dst); got.Addr() == dst || !got.Addr().IsLoopback() || err != nil {
		t.Errorf("without shared memory: %v, %v; want another loopback address", got, err)
	}
}

func TestHistogramRowsCountEverythingOnce(t *testing.T) {
	var h perf.Histogram
	for _, d := range []time.Duration{500, 700, 3000} {
		h.Record(d)
	}
	if got, want := histogramRows(&h), []histogramRow{{0, 1, 2}, {1, 2, 0}, {2, 4, 1}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestVersionNamesTheBuild(t *testing.T) {
	info := &debug.BuildInfo{
		Main:     debug.Module{Version: "v0.1.0"},
		Settings: []debug.BuildSetting{{Key: "vcs.revision", Value: "0123456789abcdef"}, {Key: "vcs.modified", Value: "true"}},
	}
	for override, want := range map[string]string{"": "weft v0.1.0 go", "v2": "weft v2 go"} {
		if got := describeBuild(override, info); !strings.HasPrefix(got, want) || !strings.HasSuffix(got, " commit 0123456789ab (modified)") {
			t.Errorf("override %q: %q", override, got)
		}
	}
}
