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

// Pair makes two network namespaces joined by a veth pair, for the length of
// the test. Their link is up and has no addresses yet; see [Host.AddAddr].
func Pair(t testing.TB) (a, b *Host) {
	t.Helper()
	const link = "veth0"
	a, b = newNamespace(t).host(link), newNamespace(t).host(link)
	a.Run(t, "ip", "link", "add", link, "type", "veth", "peer", "name", link, "netns", b.name)
	for _, h := range []*Host{a, b} {
		h.Run(t, "ip", "link", "set", "lo", "up")
		h.SetLink(t, true)
	}
	return a, b
}

func newNamespace(t testing.TB) namespace {
	t.Helper()
	needRoot(t)
	name := fmt.Sprintf("weft-test-%d-%d", os.Getpid(), namespaces.Add(1))
	remove, err := atExit("ip", "netns", "del", name)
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
	return namespace(name)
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
