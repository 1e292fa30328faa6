//go:build interop

package dropin

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/weft-rdma/weft/test/interop/lab"
)

// eachForm tests weft run where it becomes the program, and where it stays as the parent.
func eachForm(t *testing.T, test func(t *testing.T, s site, run string)) {
	s := oneHost(t).withoutWeft()
	t.Run("exec", func(t *testing.T) { test(t, s, "weft run ") })
	t.Run("stats", func(t *testing.T) { test(t, s, "weft run --stats ") })
}

func TestRunEndsAsItsProgramDoes(t *testing.T) {
	eachForm(t, func(t *testing.T, s site, run string) {
		for script, want := range map[string]string{
			"exit 0": "exit status 0", "exit 143": "exit status 143",
			"kill -TERM $$": "signal: terminated", "kill -KILL $$": "signal: killed", "kill -PIPE $$": "signal: broken pipe",
			"kill -QUIT $$": "signal: quit", "kill -SEGV $$": "signal: segmentation fault",
		} {
			r := s.start(t, "sh", "-c", "ulimit -c 0; exec "+run+"sh -c '"+script+"'").waitAny(t)
			if got := strings.TrimSuffix(r.state.String(), " (core dumped)"); got != want || strings.Contains(r.stderr, "goroutine") {
				t.Errorf("%s: %s, want %s", script, got, want)
			}
		}
	})
}

func TestRunLeavesTheProcessAsItFoundIt(t *testing.T) {
	eachForm(t, func(t *testing.T, s site, run string) {
		for _, show := range []string{"grep -E '^Sig(Blk|Ign)' /proc/self/status", "grep files /proc/self/limits", "ls /proc/self/fd", "cat"} {
			const setup = "exec 7</dev/null; ulimit -Sn 200; echo input | env --ignore-signal=HUP,INT,TTOU --block-signal=USR1 "
			if got, want := s.run(t, "sh", "-c", setup+run+show).stdout, s.run(t, "sh", "-c", setup+show).stdout; got != want {
				t.Errorf("%s printed\n%swant\n%s", show, got, want)
			}
		}
	})
}

func TestSignalsReachTheProgram(t *testing.T) {
	eachForm(t, func(t *testing.T, s site, run string) {
		signals := []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGTERM}
		script := "echo pid=$$; while :; do sleep 0.05; done"
		for _, sig := range signals {
			script = fmt.Sprintf(`trap "echo got %d." %[1]d; %s`, sig, script)
		}
		p := s.start(t, append(strings.Fields("setsid env --default-signal "+run), "sh", "-c", script)...)
		p.awaitOutput(t, "pid=")
		for _, sig := range signals {
			p.signal(t, sig)
			p.awaitOutput(t, fmt.Sprintf("got %d.", sig))
		}
		p.signal(t, syscall.SIGKILL)
		var pid int
		if _, err := fmt.Sscanf(p.waitAny(t).stdout, "pid=%d", &pid); err != nil {
			t.Fatal(err)
		}
		lab.Await(t, "the program to die with weft", func() bool {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
			return err != nil || strings.Contains(string(stat), ") Z ")
		})
	})
}

func TestCtrlCArrivesOnce(t *testing.T) {
	eachForm(t, func(t *testing.T, s site, run string) {
		argv := append([]string{"/usr/bin/python3", share(t, "testdata/terminal.py")}, strings.Fields(run)...)
		s.run(t, argv...).printed(t, "read hello, and got 1 SIGINT")
	})
}

func TestOnlyVerbsStartGo(t *testing.T) {
	r := oneHost(t).run(t, "bash", "-c", "ibstat -l; cat /proc/$$/maps /proc/$$/status; true")
	r.printed(t, `(?s)libweft-dropin\.so.*Threads:\s+1\n`)
	if strings.Contains(r.stdout, "libweft-engine") || r.traffic(t)["processes"] != 0 {
		t.Error("Go was started")
	}
}

func TestStatsCountAllDescendants(t *testing.T) {
	want := traffic{"processes": 2, "sends": 200, "receives": 200, "bytes_sent": 200 * 4096, "bytes_received": 200 * 4096}
	s := oneHost(t)
	for _, between := range []string{"", "weft run", "weft run --stats", "unshare -Urpf"} {
		got := s.run(t, append(strings.Fields(between), "sh", "-c", pingpongScript)...).traffic(t)
		if maps.DeleteFunc(got, func(_ string, n uint64) bool { return n == 0 }); !maps.Equal(got, want) {
			t.Errorf("through %q: got %v, want %v", between, got, want)
		}
	}
}

func TestStatsCountAKilledProcess(t *testing.T) {
	const script = `ibv_rc_pingpong -e -n 1000000000 & server=$!
		until ss -Hltn 'sport = :18515' | grep -q .; do sleep 0.05; done
		ibv_rc_pingpong -e -n 1000000000 127.0.0.1 & client=$!
		until [ "$(cat ` + sysfsPort + `hw_counters/sends)" -ge 10 ]; do sleep 0.05; done
		kill -KILL $server $client`
	oneHost(t).run(t, "sh", "-c", script).carried(t, traffic{"processes": 2, "sends": 10})
}

func TestEnvServesAShellAndACIJob(t *testing.T) {
	s := oneHost(t).withoutWeft()
	s.run(t, "sh", "-c", `eval "$(weft env)"; ibv_devices; ibstat -l`).printed(t, `(?s)weft0.*weft0`)
	s.withEnv(strings.Fields(s.run(t, "weft", "env", "--plain").stdout)...).run(t, "sh", "-c", pingpongScript)
}

// toolsOnly returns a directory that has just these programs.
func toolsOnly(t *testing.T, names ...string) string {
	t.Helper()
	dir := t.TempDir()
	for _, name := range names {
		path, err := exec.LookPath(name)
		if err == nil {
			err = os.Symlink(path, filepath.Join(dir, name))
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestInstalledCopyUsesItsOwnLibraries(t *testing.T) {
	target := userDir(t)
	// As under sudo, there is no Go. As under dash, the ~ reaches make.
	install := exec.CommandContext(t.Context(), "make", "-C", moduleRoot, "install", "OUT="+built(t, ""), "PREFIX=~/"+filepath.Base(target))
	install.Env = []string{"HOME=" + filepath.Dir(target), "PATH=" + toolsOnly(t, "ls", "install", "cp")}
	if out, err := install.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	r := oneHost(t).run(t, filepath.Join(target, "bin/weft"), "run", "sh", "-c", "ibv_devinfo -l; cat /proc/self/maps")
	r.printed(t, "(?s)weft0.*"+target+"/lib/weft/libibverbs")
	if strings.Contains(r.stdout, built(t, "lib")) {
		t.Error("the outer run's libraries are loaded too")
	}
}

func TestRunWarnsOfASetuidProgram(t *testing.T) {
	oneHost(t).run(t, "mount", "--version").printed(t, "warning: .*mount is setuid")
}

func TestOpenMPIUsesTheDeviceUnlessTold(t *testing.T) {
	s := oneHost(t).withEnv("OMPI_MCA_pml_base_verbose=10", "OMPI_MCA_btl_tcp_if_include=lo")
	program := compile(t, "mpi_choice.c", strings.Fields(s.host.Run(t, "pkg-config", "--cflags", "--libs", "ompi-c"))...)
	for _, c := range []struct {
		env, flags, pml  string
		onDevice, window bool
	}{
		{"", "", "ucx", true, true},
		{"", "--mca btl ^openib", "ucx", true, false},
		{"", "--mca pml ucx --mca btl self", "ucx", true, false},
		{"OMPI_MCA_btl=openib,self", "", "ob1", true, true},
		{"OMPI_MCA_pml=ob1", "", "ob1", true, true},
		{"", "--mca btl openib,self", "ob1", true, true},
		{"", "--mca pml ob1", "ob1", true, true},
		{"OMPI_MCA_btl=tcp,self", "", "ob1", false, false},
		{"", "--mca btl tcp,self", "ob1", false, false},
	} {
		t.Run(cmp.Or(c.env+c.flags, "default"), func(t *testing.T) {
			line := fmt.Sprint("mpirun -n 2 --oversubscribe --bind-to none ", c.flags, " ", program)
			if c.window {
				line += " window" // in Debian's configuration, windows need a BTL with RDMA
			}
			r := s.withEnv(strings.Fields(c.env)...).run(t, "sh", "-c", line)
			r.printed(t, "component "+c.pml+" selected")
			if sends := r.traffic(t)["sends"]; (sends >= 1000) != c.onDevice {
				t.Errorf("Weft carried %d sends", sends)
			}
			if warning := regexp.MustCompile(`(?i)warn|-----`).FindString(r.stdout + r.stderr); warning != "" {
				t.Errorf("it printed %q", warning)
			}
		})
	}
}

func TestOpenMPIParameterFileCountsAsTheEnvironmentDoes(t *testing.T) {
	s := oneHost(t).withEnv("OMPI_MCA_btl_tcp_if_include=lo")
	program := compile(t, "mpi_choice.c", strings.Fields(s.host.Run(t, "pkg-config", "--cflags", "--libs", "ompi-c"))...)
	for btl, onDevice := range map[string]bool{"^openib": true, "tcp,self": false} {
		s.withoutWeft().run(t, "sh", "-c", `mkdir -p .openmpi; echo "btl = $0" >.openmpi/mca-params.conf`, btl)
		r := s.run(t, "mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none", program)
		if sends := r.traffic(t)["sends"]; (sends >= 1000) != onDevice {
			t.Errorf("btl = %s: Weft carried %d sends", btl, sends)
		}
	}
}

func TestSanitizedProgramRuns(t *testing.T) {
	s, program := oneHost(t), compile(t, "open_device.c", "-fsanitize=address", "-libverbs")
	s.run(t, program).carried(t, traffic{"processes": 1})
	s.run(t, "env", "ASAN_OPTIONS=detect_leaks=1", program).carried(t, traffic{"processes": 1})
	s.withEnv("ASAN_OPTIONS=exitcode=9").run(t, compile(t, "sanitized.c", "-fsanitize=address", "-rdynamic"))
}

func TestThreadSanitizerSeesExit(t *testing.T) {
	const raceFound = 66
	r := oneHost(t).start(t, "setarch", "-R", compile(t, "sanitized.c", "-fsanitize=thread", "-pthread")).waitAny(t)
	if r.printed(t, "data race"); r.state.ExitCode() != raceFound {
		t.Errorf("%v, want status %d", r.state, raceFound)
	}
}
