//go:build interop

package lab

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// A namespace is the name of a network namespace, as `ip netns` knows it.
type namespace string

var namespaces atomic.Int32 // made so far, to keep their names apart

func newNamespace(t testing.TB) namespace {
	t.Helper()
	needRoot(t)
	name := fmt.Sprintf("weft-test-%d-%d", os.Getpid(), namespaces.Add(1))
	// A program's children, such as the ranks of mpirun, do not die with it.
	const removal = `ip netns pids "$1" | xargs -r kill -KILL 2>/dev/null; ip netns del "$1"`
	remove, err := atExit("sh", "-c", removal, "sh", name)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := remove(); err != nil {
			t.Error(err)
		}
	})
	if _, err := output(command(t.Context(), "ip", "netns", "add", name)); err != nil {
		t.Fatal(err)
	}
	// So that, as with IPv4, a link comes back up with its addresses.
	const keepAddrs = "/proc/sys/net/ipv6/conf/all/keep_addr_on_down"
	ns := namespace(name)
	if err := ns.enter(func() error { return os.WriteFile(keepAddrs, []byte("1"), 0) }); err != nil {
		t.Fatal(err)
	}
	ns.host("lo").SetLink(t, true)
	return ns
}

func needRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("the interoperability tests make network namespaces; run them as root")
	}
}

func (ns namespace) host(link string) *Host {
	return &Host{
		name:       string(ns),
		link:       link,
		prefix:     []string{"ip", "netns", "exec", string(ns)},
		callbackNS: ns,
		callbackIP: "127.0.0.1",
	}
}

// enter calls f on a thread that is inside ns. Sockets that f opens stay there.
func (ns namespace) enter(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer func() { _ = home.Close() }()
	target, err := os.Open("/run/netns/" + string(ns))
	if err != nil {
		return err
	}
	defer func() { _ = target.Close() }()

	if err := unix.Setns(int(target.Fd()), unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("setns", err)
	}
	// The thread goes home instead of being discarded: its end would send
	// Pdeathsig to every child that it has ever started.
	return errors.Join(f(), os.NewSyscallError("setns", unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)))
}
