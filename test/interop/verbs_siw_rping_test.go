//go:build interop

package interop

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/test/interop/lab"
)

// An rping is one of the two programs, and where it runs.
type rping struct {
	name    string
	host    *lab.Host
	ip      netip.Addr
	program []string
}

// start returns a function that waits for success, and returns the lines that show ping data.
func (r rping) start(t *testing.T, args ...string) (wait func() []string) {
	t.Helper()
	var out bytes.Buffer
	cmd := r.host.Command(t.Context(), slices.Concat(r.program, args)...)
	cmd.Stdout = &out
	p := lab.Start(t, cmd)
	return func() (pings []string) {
		t.Helper()
		p.Wait(t)
		for line := range strings.Lines(out.String()) {
			if _, data, ok := strings.Cut(line, "ping data: "); ok {
				pings = append(pings, data)
			}
		}
		return pings
	}
}

func TestSiwRping(t *testing.T) {
	l, program := startSiw(t), lab.Build(t, "cmd/weft")
	for _, f := range []family{ipv4, ipv6} {
		weft := rping{"weft", l.Host, f.host, []string{program, "rping"}}
		stock := rping{"stock", l.Guest, f.guest, []string{"rping"}}
		for _, size := range []int{64, 65535} {
			for _, pair := range [][2]rping{{weft, stock}, {stock, weft}} {
				t.Run(fmt.Sprintf("%s/%d/%s-dials", f.name, size, pair[0].name), func(t *testing.T) {
					testRping(t, pair[0], pair[1], size)
				})
			}
		}
	}
}

func testRping(t *testing.T, client, server rping, size int) {
	const count = 10
	port := fmt.Sprint(freshPort())
	args := []string{"-a", server.ip.String(), "-p", port, "-C", strconv.Itoa(count), "-S", strconv.Itoa(size), "-V", "-v"}
	waitServer := server.start(t, append(args, "-s")...)
	lab.Await(t, "the server to listen", func() bool { return server.host.Run(t, "ss", "-Htln", "sport", port) != "" })
	sent, served := client.start(t, append(args, "-c")...)(), waitServer()

	// Stock rping exits with 0 after some failures, so the pings are counted too.
	if len(sent) != count || !slices.Equal(sent, served) {
		t.Fatalf("the client shows %d pings and the server %d, want the same %d:\n%.100q\n%.100q", len(sent), len(served), count, sent, served)
	}
	for i, data := range sent {
		// A line end takes the place of the final NUL.
		if !strings.HasPrefix(data, fmt.Sprintf("rdma-ping-%d: ", i)) || len(data) != size {
			t.Errorf("ping %d has %d bytes: %.100q", i, len(data), data)
		}
	}
}
