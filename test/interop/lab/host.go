//go:build interop

// Package lab gives tests other machines to talk to: network namespaces joined
// by veth pairs or a bridge, and a real Linux kernel under QEMU.
//
// Start with [Pair], [Bridge] or [Linux]. All yield [Host] values, which run programs and
// disturb their own link. Everything needs root, and a missing tool fails the
// test. Whatever the package starts is removed even if the test binary is killed.
package lab

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Patience bounds every wait for something that should happen. It is generous,
// because the guest is emulated and the machine may be busy.
const Patience = time.Minute

// A Host is a network stack that tests can run programs on: a namespace or the guest.
// A namespace with several links has a Host for each.
type Host struct {
	name   string   // for messages
	link   string   // the interface that carries test traffic
	prefix []string // put before a command line, runs it on this host

	// Programs on this host reach the test process at callbackIP in callbackNS.
	callbackNS namespace
	callbackIP string
}

func (h *Host) String() string { return h.name }

// Command prepares a program to run on h. It is killed when ctx ends or the
// test binary dies. In the guest it has no standard input and a fresh environment.
func (h *Host) Command(ctx context.Context, argv ...string) *exec.Cmd {
	return command(ctx, append(h.prefix[:len(h.prefix):len(h.prefix)], argv...)...)
}

// Run runs a program on h to its end and returns its standard output.
func (h *Host) Run(t testing.TB, argv ...string) string {
	t.Helper()
	// Not t.Context, which has ended by the time that cleanups run.
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	out, err := output(h.Command(ctx, argv...))
	if err != nil {
		t.Fatal(err)
	}
	return out
}

// AddAddr gives h's link another address, which is usable at once.
func (h *Host) AddAddr(t testing.TB, addr netip.Prefix) {
	t.Helper()
	argv := []string{"ip", "addr", "add", addr.String(), "dev", h.link}
	if addr.Addr().Is6() {
		argv = append(argv, "nodad")
	}
	h.Run(t, argv...)
}

// Listen opens a TCP listener in the test process that programs on h can dial.
// It does not use h's link, so it is untouched by the faults made there.
func (h *Host) Listen(t testing.TB) *net.TCPListener {
	t.Helper()
	var l *net.TCPListener
	err := h.callbackNS.enter(func() (err error) {
		l, err = net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(h.callbackIP)})
		return err
	})
	if err != nil {
		t.Fatalf("listen for %v: %v", h, err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// Await polls cond until it holds, and fails the test after [Patience].
func Await(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !cond(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s", Patience, what)
		}
	}
}

func command(ctx context.Context, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = 5 * time.Second // a grandchild may hold the output open
	return cmd
}

// output is cmd.Output with the command line and its complaints in the error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", strings.Join(cmd.Args, " "), err, out, &stderr)
	}
	return string(out), nil
}
