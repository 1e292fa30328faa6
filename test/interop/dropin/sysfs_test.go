//go:build interop

package dropin

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const sysfsPort = "/sys/class/infiniband/weft0/ports/1/"

// pingpongScript has two processes send each other 100 messages of 4,096 bytes.
const pingpongScript = `ibv_rc_pingpong -e -n 100 &
	until ss -Hltn 'sport = :18515' | grep -q .; do sleep 0.05; done
	ibv_rc_pingpong -e -n 100 127.0.0.1 && wait $!`

func spacedLines(text string) (lines []string) {
	for line := range strings.Lines(text) {
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	}
	return lines
}

func TestStockToolsAgreeWithWefts(t *testing.T) {
	eachLayout(t, func(t *testing.T, s, _ site) {
		for _, argv := range [][]string{{"ibv_devinfo"}, {"ibv_devices"}, {"ibstat"}} {
			stock := spacedLines(s.run(t, argv...).stdout)
			for _, line := range spacedLines(s.withoutWeft().run(t, append([]string{"weft"}, argv...)...).stdout) {
				if !slices.Contains(stock, line) {
					t.Errorf("%s lacks the line %q", argv[0], line)
				}
			}
		}
		gid := strings.TrimSpace(s.run(t, "cat", sysfsPort+"gids/0").stdout)
		verbose := s.run(t, "ibv_devinfo", "-v")
		verbose.printed(t, `GID\[ +0\]:\s+`+gid)
		verbose.printed(t, `active_width:\s+4X.*\n\s+active_speed:\s+25.0 Gbps`)
		s.run(t, "ibstatus").printed(t, `(?s)`+gid+`.*4: ACTIVE.*100 Gb/sec \(4X EDR\)`)
	})
}

func TestEveryWayToNameAPath(t *testing.T) {
	s := oneHost(t)
	s.run(t, compile(t, "paths.c"))
	listing := s.run(t, "ls", "-lR", "/dev/infiniband", "/sys/class/infiniband", "/sys/class/infiniband_verbs")
	listing.printed(t, `(?m)^crw-rw-rw-.* uverbs0$`)
	if strings.Contains(listing.stderr, "ls:") {
		t.Error("ls complained")
	}
	s.run(t, "find", "/sys/class/infiniband", "-name", "lid").printed(t, sysfsPort+"lid\n")
	s.run(t, "/usr/bin/python3", "-c", "import glob; print(open(*glob.glob('/sys/class/infiniband/*/ports/*/state')).read())").printed(t, "4: ACTIVE")
}

func TestTreeFollowsTheAddress(t *testing.T) {
	s, _ := twoHosts(t)
	script := fmt.Sprintf("cat %sgids/0; ip -br address show dev $(ls /sys/class/infiniband/weft0/device/net/)", sysfsPort)
	s.run(t, "sh", "-c", script).printed(t, `:ffff:c000:0201\n.* 192\.0\.2\.1/24`)
	s.run(t, "env", "WEFT_ADDR=127.0.0.1", "weft", "run", "sh", "-c", script).printed(t, `:ffff:7f00:0001\nlo `)
}

func TestCountersAccumulateOverProcesses(t *testing.T) {
	s := oneHost(t)
	for runs := 1; runs <= 2; runs++ {
		s.withoutWeft().run(t, "weft", "run", "sh", "-c", pingpongScript)
		for name, each := range map[string]int{
			"counters/port_xmit_packets": 200, "counters/port_rcv_data": 200 * 4096 / 4, "hw_counters/receives": 200, "counters/symbol_error": 0,
		} {
			if got, want := strings.TrimSpace(s.run(t, "cat", sysfsPort+name).stdout), strconv.Itoa(runs*each); got != want {
				t.Errorf("after %d runs %s is %s, want %s", runs, name, got, want)
			}
		}
	}
}

func TestTreeGoesElsewhereIfItMust(t *testing.T) {
	s := oneHost(t)
	taken := userDir(t)
	if err := os.Mkdir(filepath.Join(taken, fmt.Sprint("weft-", user)), 0o777); err != nil { // by root
		t.Fatal(err)
	}
	// Each run gets mounts of its own, so that the machine's /tmp is left alone.
	const readOnly = `mount --bind "$HOME" "$HOME" && for d in /tmp /var/tmp; do mount --rbind $d $d && mount -o remount,bind,ro $d || exit; done; exec "$@"`
	confined := func(s site, argv ...string) result {
		return s.withoutWeft().run(t, append([]string{"unshare", "-cm", "--keep-caps", "sh", "-c", readOnly, "sh", "weft", "run"}, argv...)...)
	}
	for _, unusable := range []string{"/nonexistent", "/usr", taken} {
		r := confined(s.withEnv("TMPDIR="+unusable, "XDG_RUNTIME_DIR="+s.home), "sh", "-c", "echo $WEFT_SYSFS; ibstat -l")
		r.printed(t, "^"+s.home+"/weft-.*\nweft0\n$")
	}
	r := confined(s.withEnv("TMPDIR=/usr"), "sh", "-c", pingpongScript)
	r.printed(t, "warning: the device has no files in /sys.*set TMPDIR")
}
