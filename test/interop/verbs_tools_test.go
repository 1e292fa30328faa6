//go:build interop

package interop

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/test/interop/lab"
)

var pingpongTools = []string{"ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"}

// A toolRun is a tool in the background, whose output can be read meanwhile.
type toolRun struct {
	*lab.Process
	log string
}

// startTool runs argv with no WEFT_ADDR, and both its outputs in one file.
func startTool(t *testing.T, h *lab.Host, argv ...string) toolRun {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "output"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	cmd := h.Command(t.Context(), append([]string{"sh", "-c", `unset WEFT_ADDR; exec "$@" 2>&1`, "sh"}, argv...)...)
	cmd.Stdout = log
	run := toolRun{lab.Start(t, cmd), log.Name()}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("output of %v on %v:\n%.4000s", argv, h, run.output())
		}
	})
	return run
}

func (r toolRun) output() string {
	content, _ := os.ReadFile(r.log) // startTool has made it
	return string(content)
}

func (r toolRun) await(t *testing.T, text string) {
	t.Helper()
	lab.Await(t, fmt.Sprintf("%v to print %q", r, text), func() bool { return strings.Contains(r.output(), text) })
}

// finish waits for a successful end, with the given text in the output.
func (r toolRun) finish(t *testing.T, text string) {
	t.Helper()
	if r.Wait(t); !strings.Contains(r.output(), text) {
		t.Errorf("%v did not print %q", r, text)
	}
}

func TestVerbsToolsBetweenNamespaces(t *testing.T) {
	weft := lab.Build(t, "cmd/weft")
	for name, c := range map[string]struct {
		client, server string
		flags          []string
	}{
		"IPv4":        {"192.0.2.1/24", "192.0.2.2/24", nil},
		"IPv4 by GID": {"192.0.2.1/24", "192.0.2.2/24", []string{"-g", "0"}},
		"IPv6":        {"2001:db8::1/64", "2001:db8::2/64", nil},
		"IPv6 by GID": {"2001:db8::1/64", "2001:db8::2/64", []string{"-g", "0"}},
		// The two addresses give the same LID.
		"two subnets": {"198.18.0.1/32", "198.19.0.1/32", nil},
	} {
		t.Run(name, func(t *testing.T) {
			clientHost, serverHost := lab.Pair(t)
			from, to := netip.MustParsePrefix(c.client), netip.MustParsePrefix(c.server)
			clientHost.AddAddr(t, from)
			serverHost.AddAddr(t, to)
			if from.IsSingleIP() {
				clientHost.Run(t, "ip", "route", "add", c.server, "dev", "veth0")
				serverHost.Run(t, "ip", "route", "add", c.client, "dev", "veth0")
			}
			pair := func(want string, serverArgs, clientArgs []string) {
				server := startTool(t, serverHost, append([]string{weft}, serverArgs...)...)
				server.await(t, "waiting for a client")
				startTool(t, clientHost, slices.Concat([]string{weft}, clientArgs, []string{to.Addr().String()})...).finish(t, want)
				server.finish(t, want)
			}
			for _, tool := range pingpongTools {
				args := append([]string{tool, "-c", "-n", "200"}, c.flags...)
				pair("200 iters in", args, args)
			}
			pair("200 pings with", []string{"rping", "-s", "-V"}, []string{"rping", "-c", "-V", "-C", "200", "-S", "9000", "-a"})
			for _, tool := range []string{"ibv_devices", "ibv_devinfo", "ibstat"} {
				startTool(t, clientHost, weft, tool).finish(t, "weft0")
			}
		})
	}
}

func TestPingpongsEndWhenTheNetworkDrops(t *testing.T) {
	weft := lab.Build(t, "cmd/weft")
	clientHost, serverHost := lab.Pair(t)
	clientHost.AddAddr(t, netip.MustParsePrefix("192.0.2.1/24"))
	serverHost.AddAddr(t, netip.MustParsePrefix("192.0.2.2/24"))
	var ends []toolRun
	for i, tool := range pingpongTools {
		args := []string{weft, tool, "-e", "-n", "1000000000", "--timeout", "3", "-p", fmt.Sprint(18515 + i)}
		server := startTool(t, serverHost, args...)
		server.await(t, "waiting for a client")
		client := startTool(t, clientHost, append(args, "192.0.2.2")...)
		client.await(t, "remote address")
		ends = append(ends, server, client)
	}
	heal := lab.Partition(t, clientHost, serverHost)
	for _, end := range ends {
		end.await(t, "of 1000000000 iterations with 192.0.2.")
	}
	heal()
}

var addressLine = regexp.MustCompile(`(?m)^  (local|remote) address: +(LID \w+, QPN \w+, PSN \w+)[,:] (GID \S+)\n`)

// addresses waits until the tool has printed count of each kind.
func (r toolRun) addresses(t *testing.T, count int) (local, remote []string) {
	t.Helper()
	lab.Await(t, fmt.Sprintf("%v to print its addresses", r), func() bool {
		found := map[string][]string{}
		for _, match := range addressLine.FindAllStringSubmatch(r.output(), -1) {
			found[match[1]] = append(found[match[1]], match[2]+", "+match[3])
		}
		local, remote = found["local"], found["remote"]
		return len(local) == count && len(remote) == count
	})
	return local, remote
}

// The stock programs are on RoCE, which weft0 does not speak, so this goes as far as the exchange.
func TestPingpongExchangeWithStockPrograms(t *testing.T) {
	l, weft := lab.Linux(t), lab.Build(t, "cmd/weft")
	l.Guest.Run(t, "peer", "rxe", "eth0")
	const hostIP, guestIP = "192.0.2.1", "192.0.2.2"
	// The stock server does not say when it listens. $0 is its port.
	const announceListener = `{ until ss -Htln sport = "$0" | grep -q .; do sleep 0.2; done; echo listening; } & exec "$@"`
	lastPort := 18600
	for _, tool := range pingpongTools {
		for _, role := range []string{"client", "server"} {
			lastPort++
			port := fmt.Sprint(lastPort)
			t.Run(tool+"/"+role, func(t *testing.T) {
				qps, args := 1, []string{tool, "-e", "-p", port}
				if tool == "ibv_srq_pingpong" {
					qps = 16
				}
				ours := slices.Concat([]string{weft}, args, []string{"-g", "0", "--timeout", lab.Patience.String()})
				theirs := slices.Concat([]string{"stdbuf", "-oL"}, args, []string{"-d", "rxe0", "-g", "1"})
				var weftEnd, stockEnd toolRun
				if role == "client" {
					stockEnd = startTool(t, l.Guest, append([]string{"sh", "-c", announceListener, port}, theirs...)...)
					stockEnd.await(t, "listening")
					weftEnd = startTool(t, l.Host, append(ours, guestIP)...)
				} else {
					weftEnd = startTool(t, l.Host, ours...)
					weftEnd.await(t, "waiting for a client")
					stockEnd = startTool(t, l.Guest, append(theirs, hostIP)...)
				}
				weftLocal, weftRemote := weftEnd.addresses(t, qps)
				stockLocal, stockRemote := stockEnd.addresses(t, qps)
				if !slices.Equal(weftLocal, stockRemote) || !slices.Equal(stockLocal, weftRemote) || !strings.HasSuffix(weftLocal[0], "::ffff:"+hostIP) {
					t.Error("the two ends disagree")
				}
				if strings.Contains(weftEnd.output(), "the same tool") {
					t.Error("the exchange did not end well")
				}
			})
		}
	}
}

func TestDeviceToolsAgreeWithStockPrograms(t *testing.T) {
	l, weft := lab.Linux(t), lab.Build(t, "cmd/weft")
	// The stock ibstat does not show iWARP devices.
	commandLines := []string{
		"ibv_devices", "ibstat rxe0", "ibstat rxe0 1", "ibstat -s rxe0", "ibstat -p rxe0",
		"ibv_devinfo -d rxe0 -i 1", "ibv_devinfo -v -d rxe0", "ibv_devinfo -v -d siw1",
	}
	// One script runs them all, since each command in the guest is slow to start.
	const separator = "-----8<-----"
	script := "set -e; peer rxe eth0; peer siw eth1"
	for _, commandLine := range commandLines {
		script += fmt.Sprintf("; echo '%[1]s'; %[2]s %[3]s; echo '%[1]s'; %[3]s", separator, weft, commandLine)
	}
	outputs := strings.Split(l.Guest.Run(t, "sh", "-c", script), separator+"\n")[1:]

	softwareRow := regexp.MustCompile(`(?m)^ +weft0 .*\n`)
	// Of the stock ibv_devinfo's lines, these are the ones that sysfs has the facts for.
	inSysfs := regexp.MustCompile(`(?m)^(\t*(hca_id|transport|node_guid|sys_image_guid|phys_port_cnt|port|state|sm_lid|port_lid|port_lmc|` +
		`link_layer|port_cap_flags|sm_sl|pkey_tbl_len|gid_tbl_len|active_width|active_speed|phys_state|GID\[.*\]):.*)?\n`)
	for i, commandLine := range commandLines {
		got, want := softwareRow.ReplaceAllString(outputs[2*i], ""), outputs[2*i+1]
		if strings.HasPrefix(commandLine, "ibv_devinfo") {
			want = strings.Join(inSysfs.FindAllString(want, -1), "")
		}
		if got != want || want == "" {
			t.Errorf("weft %s printed\n%s\nwant\n%s", commandLine, got, want)
		}
	}
}
