package rds_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/rds"
)

// The test binary is its own child process, in the role that this variable names.
const childRole = "WEFT_TEST_CHILD"

// runChild binds os.Args[1], says so, and plays its role until its standard input closes.
func runChild(role string) {
	c, err := rds.Listen(os.Args[1])
	if err != nil {
		panic(err)
	}
	fmt.Println("bound")
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	buf := make([]byte, rds.MaxDatagram)
	for role == "echo" {
		if n, from, err := c.ReadFromAddrPort(buf); err == nil {
			_, _ = c.WriteToAddrPort(buf[:n], from) // fails only once the test has gone
		}
	}
	if target, err := netip.ParseAddrPort(role); err == nil {
		for i := 0; err == nil && i < 20_000; i++ {
			err = errors.Join(sized(64).send(c, target, i, i+1), sized(64).receive(c, target, i, i+1))
		}
		fmt.Println(err)
	}
	select {}
}

type child struct {
	*exec.Cmd
	addr netip.AddrPort
	says *bufio.Scanner
}

// spawn starts a child that lasts no longer than the test.
func spawn(t *testing.T, role, argument string, env []string) (cmd *exec.Cmd, stdin io.WriteCloser, stdout io.Reader) {
	t.Helper()
	cmd = exec.Command(os.Args[0], argument)
	// The race detector would pause for a second at exit, and let a child that has a race go on.
	cmd.Env = slices.Concat(os.Environ(), env, []string{childRole + "=" + role, "GORACE=atexit_sleep_ms=0 halt_on_error=1"})
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stdout, err = cmd.StdoutPipe()
	must(t, errors.Join(err, cmd.Start()))
	t.Cleanup(child{Cmd: cmd}.kill)
	return cmd, stdin, stdout
}

// startChild takes the role "echo", "deaf", or the address of an echo to play ping-pong with.
func startChild(t *testing.T, role string, addr netip.AddrPort, config rds.Config) child {
	t.Helper()
	cmd, _, stdout := spawn(t, role, addr.String(), []string{fmt.Sprint("WEFT_SHM=", !config.DisableSharedMemory)})
	c := child{cmd, addr, bufio.NewScanner(stdout)}
	if !c.says.Scan() {
		t.Fatal("the child did not start")
	}
	return c
}

func (c child) kill() {
	_ = c.Process.Kill()
	_ = c.Wait()
}

// stop returns once every thread of the child has stopped.
func (c child) stop(t *testing.T) {
	must(t, c.Process.Signal(syscall.SIGSTOP))
	var info unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, c.Process.Pid, &info, unix.WSTOPPED, nil), syscall.EINTR) {
		runtime.Gosched()
	}
}

func (c child) echoes(t *testing.T, a *rds.Conn, s stream, count int) {
	t.Helper()
	defer background(t, func() error { return s.send(a, c.addr, 0, count) })()
	must(t, s.receive(a, c.addr, 0, count))
}

func TestAKilledPeerLeavesDatagramsInDoubtAndItsSuccessorWorks(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, addr := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		first := startChild(t, "echo", addr, p.config)
		first.echoes(t, a, mixed, 2000)
		must(t, a.Flush(within(t, patience)))

		first.stop(t)
		must(t, sized(100).send(a, addr, 0, 3))
		wantError(t, a.Flush(within(t, 10*time.Millisecond)), context.DeadlineExceeded)
		first.kill()
		second := startChild(t, "echo", addr, p.config)
		if report := wantReport(t, a.Flush(within(t, patience))); report.InDoubt != 3 || report.NotDelivered != 0 {
			t.Fatal(report)
		}
		second.echoes(t, a, mixed, 2000)
	})
}

func TestAStoppedPeerIsWaitedForBeyondTheTimeout(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.Timeout = time.Second
		peer := startChild(t, "echo", netip.AddrPortFrom(p.to, 4000), p.config)
		a := p.sender(t)
		peer.echoes(t, a, mixed, 10)
		peer.stop(t)
		time.AfterFunc(3*p.config.Timeout, func() { _ = peer.Process.Signal(syscall.SIGCONT) })
		newcomer := p.sender(t)
		must(t, sized(100).send(newcomer, peer.addr, 0, 1))
		peer.echoes(t, a, sized(100_000), 200)
		must(t, sized(100).receive(newcomer, peer.addr, 0, 1))
	})
}

func TestAReceiverWithNoDescriptorLeftSaysSo(t *testing.T) {
	p := path{newHost(), newHost(), rds.Config{Timeout: time.Second}}
	peer := startChild(t, "echo", netip.AddrPortFrom(p.to, 4000), p.config)
	peer.echoes(t, p.sender(t), mixed, 1)
	fds := "/proc/" + strconv.Itoa(peer.Process.Pid) + "/fd/"
	lowestFree := uint64(0)
	for ; ; lowestFree++ {
		if _, err := os.Lstat(fds + strconv.FormatUint(lowestFree, 10)); err != nil {
			break
		}
	}
	must(t, unix.Prlimit(peer.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: lowestFree, Max: lowestFree}, nil))
	a := p.sender(t)
	must(t, sized(1).send(a, peer.addr, 0, 1))
	if report := wantReport(t, a.Flush(within(t, patience))); !strings.Contains(report.Error(), "too many open files") {
		t.Fatal(report)
	}
}

// resources lists the shared memory that this process maps, and counts its descriptors.
func resources(t *testing.T) (mappings []string, descriptors int) {
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	for line := range strings.Lines(string(maps)) {
		if fields := strings.Fields(line); strings.HasSuffix(fields[1], "s") {
			mappings = append(mappings, strings.Join(fields[5:], " "))
		}
	}
	fds, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return mappings, len(fds)
}

func TestAHundredKillsAndRestartsLeaveNothingBehind(t *testing.T) {
	for _, tcp := range []bool{false, true} {
		p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: tcp}}
		a, addr := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		mappedBefore, openBefore := resources(t)
		for range 100 {
			peer := startChild(t, "echo", addr, p.config)
			peer.echoes(t, a, sized(100_000), 3)
			if mapped, _ := resources(t); slices.ContainsFunc(mapped, func(m string) bool { return strings.HasPrefix(m, "/dev/shm") }) {
				t.Fatalf("/dev/shm is in use: %q", mapped)
			}
			must(t, a.Flush(within(t, patience)))
			peer.kill()
			eventually(t, "the death is noticed", func() bool { return len(socket(a).Flows) == 0 })
		}
		eventually(t, "mappings and descriptors are as before", func() bool {
			mapped, open := resources(t)
			return len(mapped) <= len(mappedBefore) && open <= openBefore
		})
		if names, err := os.ReadFile("/proc/net/unix"); err != nil || strings.Contains(string(names), addr.String()) {
			t.Fatalf("the dead peer's name remains (%v)", err)
		}
	}
}

// cpuTime is what the kernel has charged to all of a process's threads.
func cpuTime(t *testing.T, pid int) time.Duration {
	var ts unix.Timespec
	must(t, unix.ClockGettime(int32(^pid<<3|2), &ts)) // as clock_getcpuclockid makes it
	return time.Duration(ts.Nano())
}

// resident returns one of the measures of a process's memory in /proc/PID/status.
func resident(t *testing.T, pid int, measure string) (kib int) {
	status, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	must(t, err)
	_, rest, _ := strings.Cut(string(status), measure+":")
	_, err = fmt.Sscan(rest, &kib)
	must(t, err)
	return kib
}

func TestAHundredIdlePeersCostNoCPUAndGiveBackTheirRings(t *testing.T) {
	for _, tcp := range []bool{false, true} {
		config := rds.Config{DisableSharedMemory: tcp}
		hub := startChild(t, "echo", netip.AddrPortFrom(newHost(), 4000), config)
		for range 100 {
			hub.echoes(t, listen(t, config, netip.AddrPortFrom(newHost(), 0)), sized(200_000), 1)
		}
		eventually(t, "a second passes with under 1% of a core and 16 KiB of rings a peer", func() bool {
			before := cpuTime(t, hub.Process.Pid)
			time.Sleep(time.Second)
			return cpuTime(t, hub.Process.Pid)-before < 10*time.Millisecond && resident(t, hub.Process.Pid, "RssShmem") <= 100*16
		})
	}
}

// Spinning away a time slice per message would take minutes of CPU time here.
func TestPingPongMakesSteadyProgressOnOneCPU(t *testing.T) {
	runtime.LockOSThread() // children inherit this thread's affinity
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	must(t, unix.SchedSetaffinity(0, &one))
	defer func() { must(t, unix.SchedSetaffinity(0, &all)) }()

	for _, tcp := range []bool{false, true} {
		config := rds.Config{DisableSharedMemory: tcp}
		echo := startChild(t, "echo", netip.AddrPortFrom(newHost(), 4000), config)
		player := startChild(t, echo.addr.String(), netip.AddrPortFrom(newHost(), 4000), config)
		if player.says.Scan(); player.says.Text() != "<nil>" {
			t.Fatalf("tcp=%v: %s", tcp, player.says.Text())
		}
		if used := cpuTime(t, echo.Process.Pid); used > 10*time.Second {
			t.Errorf("tcp=%v: 20,000 echoes took %v of CPU time", tcp, used)
		}
	}
}

func TestAnotherProcessCanBeInspected(t *testing.T) {
	p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true}}
	peer, a := startChild(t, "deaf", netip.AddrPortFrom(p.to, 4000), p.config), p.sender(t)
	must(t, errors.Join(sized(1000).send(a, peer.addr, 0, 5), a.Flush(within(t, patience))))
	processes, _ := inspect.Collect(t.Context()) // other tests' processes may be stopped
	i := slices.IndexFunc(processes, func(p inspect.Process) bool { return p.PID == peer.Process.Pid })
	if i < 0 {
		t.Fatalf("process %d is not among %+v", peer.Process.Pid, processes)
	}
	got := processes[i].RDS
	if len(got.Sockets) != 1 || got.Sockets[0].Addr != peer.addr || got.Sockets[0].QueuedDatagrams != 5 ||
		len(got.Connections) != 1 || got.Connections[0].Received != 5 || got.Connections[0].Dialect != "weft" {
		t.Fatalf("got %+v", got)
	}
}
