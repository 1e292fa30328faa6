//go:build interop

package dropin

import (
	"slices"
	"strings"
	"testing"
)

const ucxIterations = 500

func runUCXPerftest(t *testing.T, server, client site, counter string, flags ...string) {
	t.Helper()
	const port = 13337
	p := server.serve(t, port, "ucx_perftest")
	r := client.run(t, slices.Concat([]string{"ucx_perftest", server.ip.String(), "-n", "500", "-w", "10"}, flags)...)
	r.printed(t, `Final: +500 `)
	r.carried(t, traffic{counter: ucxIterations})
	p.wait(t).carried(t, traffic{"processes": 1})
}

// UCT is UCX's lower layer, in which a test names the transport.
func TestUCXTransports(t *testing.T) {
	for _, c := range []struct{ transport, test, counter string }{
		{"rc_verbs", "am_lat", "sends"},
		{"rc_verbs", "am_bw", "sends"},
		{"rc_verbs", "am_bw -D bcopy -s 4096", "sends"},
		{"rc_verbs", "am_bw -D zcopy -s 8000", "sends"},
		{"rc_verbs", "put_lat", "writes"},
		{"rc_verbs", "put_bw -D zcopy -s 65536", "writes"},
		{"rc_verbs", "get -D bcopy", "reads"},
		{"rc_verbs", "get -D zcopy -s 65536", "reads"},
		{"rc_verbs", "add_lat", "atomics"},
		{"rc_verbs", "fadd", "atomics"},
		{"rc_verbs", "cswap", "atomics"},
		{"ud_verbs", "am_lat", "sends"},
		{"ud_verbs", "am_bw", "sends"},
		{"ud_verbs", "am_bw -D bcopy -s 2048", "sends"},
		{"ud_verbs", "am_bw -D zcopy -s 2048", "sends"},
	} {
		t.Run(caseName(c.transport+" "+c.test), func(t *testing.T) {
			eachLayout(t, func(t *testing.T, server, client site) {
				runUCXPerftest(t, server, client, c.counter, strings.Fields("-d weft0:1 -x "+c.transport+" -t "+c.test)...)
			})
		})
	}
}

// UCP, the upper layer, chooses among the transports in UCX_TLS.
func TestUCXProtocols(t *testing.T) {
	for _, c := range []struct{ transport, test, counter string }{
		{"default", "tag_lat", "sends"},
		{"default", "tag_lat -I -E sleep", "sends"},
		{"default", "tag_bw -s 1048576", "sends"},
		{"default", "stream_bw -s 4096", "sends"},
		{"default", "ucp_am_bw -e", "sends"},
		{"default", "ucp_put_bw -s 65536", "writes"},
		{"default", "ucp_get -s 65536", "reads"},
		{"default", "ucp_fadd", "sends"}, // UCP uses a device's atomics only if they include 32-bit ones
		{"ud_verbs", "tag_lat", "sends"},
		{"ud_verbs", "tag_bw -s 65536", "sends"},
	} {
		t.Run(caseName(c.transport+" "+c.test), func(t *testing.T) {
			eachLayout(t, func(t *testing.T, server, client site) {
				if c.transport != "default" {
					server, client = server.withEnv("UCX_TLS="+c.transport), client.withEnv("UCX_TLS="+c.transport)
				}
				runUCXPerftest(t, server, client, c.counter, strings.Fields("-t "+c.test)...)
			})
		})
	}
}
