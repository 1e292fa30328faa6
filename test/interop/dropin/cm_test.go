//go:build interop

package dropin

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/lab"
)

// eachLayoutWithoutAddr is eachLayout for connections, which need no WEFT_ADDR.
func eachLayoutWithoutAddr(t *testing.T, test func(t *testing.T, server, client site)) {
	t.Helper()
	eachLayout(t, func(t *testing.T, server, client site) {
		test(t, server.withEnv("WEFT_ADDR="), client.withEnv("WEFT_ADDR="))
	})
}

const pings = 20

var (
	rpingServed = traffic{"sends": 2 * pings, "reads": pings, "writes": pings}
	rpingSent   = traffic{"sends": 2 * pings, "receives": 2 * pings}
)

func rpingArgs(server netip.Addr, port int, more ...string) []string {
	return append([]string{"rping", "-a", server.String(), "-p", fmt.Sprint(port), "-C", fmt.Sprint(pings), "-S", "4000", "-V", "-v"}, more...)
}

// pinged looks for the last ping, since stock rping exits with 0 after some failures.
func pinged(t *testing.T, output string) {
	t.Helper()
	if want := fmt.Sprintf("ping data: rdma-ping-%d: ", pings-1); !strings.Contains(output, want) {
		t.Errorf("rping did not print %q", want)
	}
}

func TestCMRping(t *testing.T) {
	const port = 7174
	for name, flags := range map[string][]string{"managed-qp": nil, "own-qp": {"-q"}} {
		t.Run(name, func(t *testing.T) {
			eachLayoutWithoutAddr(t, func(t *testing.T, server, client site) {
				args := rpingArgs(server.ip, port, flags...)
				s := server.serve(t, port, slices.Concat(args, []string{"-s"})...)
				c := client.run(t, append(args, "-c")...)
				pinged(t, c.stdout)
				c.carried(t, rpingSent)
				s.wait(t).carried(t, rpingServed)
			})
		})
	}
}

func TestCMRpingMeetsWeftRping(t *testing.T) {
	eachLayoutWithoutAddr(t, func(t *testing.T, server, client site) {
		s := server.withoutWeft().serve(t, 7174, append([]string{"weft"}, rpingArgs(server.ip, 7174, "-s")...)...)
		client.run(t, rpingArgs(server.ip, 7174, "-c")...).carried(t, rpingSent)
		pinged(t, s.wait(t).stdout)

		s = server.serve(t, 7175, rpingArgs(server.ip, 7175, "-s")...)
		pinged(t, client.withoutWeft().run(t, append([]string{"weft"}, rpingArgs(server.ip, 7175, "-c")...)...).stdout)
		s.wait(t).carried(t, rpingServed)
	})
}

func TestCMRpingMeetsSiw(t *testing.T) {
	l := lab.Linux(t)
	l.Guest.Run(t, "peer", "siw", "eth0")
	hostIP, guestIP := l.FreshAddrs(t, lab.Order{})
	host := newSite(t, l.Host, hostIP)
	for i, flags := range [][]string{nil, {"-q"}} {
		port := 7300 + 2*i
		linux := lab.Start(t, l.Guest.Command(t.Context(), rpingArgs(guestIP, port, "-s")...))
		lab.Await(t, "siw to listen", func() bool { return l.Guest.Run(t, "ss", "-Htln", "sport", fmt.Sprint(port)) != "" })
		c := host.run(t, append(rpingArgs(guestIP, port, "-c"), flags...)...)
		pinged(t, c.stdout)
		c.carried(t, rpingSent)
		linux.Wait(t)

		s := host.serve(t, port+1, append(rpingArgs(hostIP, port+1, "-s"), flags...)...)
		pinged(t, l.Guest.Run(t, rpingArgs(hostIP, port+1, "-c")...))
		s.wait(t).carried(t, rpingServed)
	}
}

// exchange runs one of librdmacm's examples, whose two ends each send and receive.
func exchange(t *testing.T, server, client site, port int, want traffic, argv ...string) {
	t.Helper()
	s := server.serve(t, port, argv...)
	client.run(t, slices.Concat(argv, []string{"-s", server.ip.String()})...).carried(t, want)
	s.wait(t).carried(t, want)
}

func TestCMUcmatose(t *testing.T) {
	eachLayoutWithoutAddr(t, func(t *testing.T, server, client site) {
		const migrate = "-m"
		exchange(t, server, client, 7471, traffic{"sends": 320, "receives": 320}, "ucmatose", "-p", "7471", "-c", "32", "-C", "10", "-t", "32", migrate)
	})
}

func TestCMUdaddy(t *testing.T) {
	eachLayout(t, func(t *testing.T, server, client site) {
		exchange(t, server, client, 7174, traffic{"sends": 40, "receives": 40}, "udaddy", "-c", "4", "-C", "10")
	})
}

func TestCMDatagramsBetweenHostsAskForAddr(t *testing.T) {
	server, client := twoHosts(t)
	server.serve(t, 7174, "udaddy")
	r := client.withEnv("WEFT_ADDR=").start(t, "udaddy", "-s", server.ip.String()).waitAny(t)
	r.printed(t, `weft: rdma_connect: .*set WEFT_ADDR`)
	r.printed(t, `RDMA_CM_EVENT_UNREACHABLE`)
}

func TestCMSynchronousEndpoints(t *testing.T) {
	eachLayoutWithoutAddr(t, func(t *testing.T, server, client site) {
		one := traffic{"sends": 1, "receives": 1}
		s := server.serve(t, 7471, "rdma_server")
		client.run(t, "rdma_client", "-s", server.ip.String()).carried(t, one)
		s.wait(t).carried(t, one)
	})
}

func TestCMMckey(t *testing.T) {
	eachLayout(t, func(t *testing.T, receiver, sender site) {
		mckey := func(s site, more ...string) []string {
			return append([]string{"stdbuf", "-oL", "mckey", "-m", "239.1.2.3", "-b", s.ip.String(), "-C", "10"}, more...)
		}
		r := receiver.start(t, mckey(receiver)...)
		r.awaitOutput(t, "joined")
		sender.run(t, mckey(sender, "-s")...).carried(t, traffic{"sends": 10})
		r.wait(t).carried(t, traffic{"receives": 10})
	})
}

func TestCMQperf(t *testing.T) {
	eachLayoutWithoutAddr(t, func(t *testing.T, server, client site) {
		s := server.serve(t, 19765, "qperf")
		c := client.run(t, "qperf", server.ip.String(), "-cm1", "-t", "1", "rc_lat", "rc_rdma_read_bw", "quit")
		c.printed(t, `latency += [\s\S]*bw += `)
		c.carried(t, traffic{"sends": 1, "receives": 1, "reads": 1})
		s.wait(t)
	})
}

func TestCMLibfabric(t *testing.T) {
	const rounds = 50
	for _, endpoint := range []string{"msg", "rdm", "dgram"} {
		t.Run(endpoint, func(t *testing.T) {
			eachLayout(t, func(t *testing.T, server, client site) {
				argv := []string{"fi_pingpong", "-p", "verbs", "-e", endpoint, "-I", fmt.Sprint(rounds), "-S", "1024", "-c"}
				want := traffic{"sends": rounds, "receives": rounds}
				// It then looks for a disconnection after every empty poll, and may miss the last completions.
				const eager = "FI_OFI_RXM_CM_PROGRESS_INTERVAL=1"
				server, client = server.withEnv(eager), client.withEnv(eager)
				s := server.serve(t, 47592, argv...)
				client.run(t, append(argv, server.ip.String())...).carried(t, want)
				s.wait(t).carried(t, want)
			})
		})
	}
}

func TestCMCorners(t *testing.T) {
	program := compile(t, "cm.c", "-lrdmacm", "-libverbs", "-lpthread", "-ldl")
	host := oneHost(t).withPatience(30 * time.Second)
	one := traffic{"receives": 1}
	for name, want := range map[string]traffic{
		"channels": nil, "addresses": nil, "early_request": nil, "rejects": nil, "disconnects": nil, "no_qp": nil, "destroy_waits": nil,
		"newer_calls": nil, "terms": one, "own_qp": one, "shared_queue": one, "datagrams": one, "forked": one,
		"brief_visits": nil, "send_only": one, "qp_destroyed_under_an_event": nil,
	} {
		for _, shm := range []string{"on", "off"} {
			t.Run(name+"/shm-"+shm, func(t *testing.T) {
				host.withEnv("WEFT_SHM="+shm).run(t, program, name).carried(t, want)
			})
		}
	}
	t.Run("channel_destroyed_under_a_waiter", func(t *testing.T) {
		host.run(t, program, "channel_destroyed_under_a_waiter").printed(t, `rdma_get_cm_event: the channel has been destroyed`)
	})
	for _, fault := range []string{"qp-error=1", "peer-death=1,delay=5ms", "port-down=1"} {
		t.Run(fault, func(t *testing.T) {
			eachLinkAlone(t, func(t *testing.T, s site) {
				s.withPatience(30*time.Second).withRunFlags("--fault", fault).run(t, program, "faulty").carried(t, one)
			})
		})
	}
	t.Run("misuse", func(t *testing.T) {
		r := host.run(t, program, "misuse")
		lines := []string{
			`rdma_create_id: there is no port space`, `rdma_connect: .* is not bound`, `rdma_create_qp: .* has no device`,
			`rdma_bind_addr: .* family 1`, `rdma_listen: .* NULL`, `rdma_set_option: .* takes 1 bytes`, `rdma_connect: .* the limit is 128`,
		}
		r.printed(t, `^weft: `+strings.Join(lines, `.*\nweft: `)+`.*\nweft: processes=`)
	})
}
