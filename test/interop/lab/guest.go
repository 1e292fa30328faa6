//go:build interop

package lab

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
)

// A Lab is the booted guest and the namespace that faces it. Tests share it, so
// those that disturb the link must not run in parallel with others.
type Lab struct {
	Guest *Host // the Linux kernel; its link is eth0
	Host  *Host // where Weft runs; its link is tap0

	pairs atomic.Uint32 // handed out by FreshAddrs
}

// The guest's addresses for [Lab.FreshAddrs], each in the middle of its subnet.
var (
	guestPrefix4 = netip.MustParsePrefix("198.18.128.0/16")
	guestPrefix6 = netip.MustParsePrefix("2001:db8:2::8000/64")
)

var (
	bootOnce = sync.OnceValues(boot)
	shutDown func() error // set by Main, replaced by boot
)

// Main runs the tests and then stops the guest, if one of them booted it.
// A package that uses [Linux] calls it from TestMain and exits with its result.
func Main(m *testing.M) int {
	shutDown = func() error { return nil }
	status := m.Run()
	if err := shutDown(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return status
}

// Linux returns the lab, booting the guest on the first call. The kernel's
// services are off until a test starts them: Guest.Run(t, "peer", "rds").
func Linux(t testing.TB) *Lab {
	t.Helper()
	needRoot(t)
	l, err := bootOnce()
	if err != nil {
		t.Fatalf("no Linux guest: %v", err)
	}
	return l
}

func boot() (*Lab, error) {
	if shutDown == nil {
		return nil, errors.New("TestMain must call lab.Main")
	}
	ctx := context.Background() // building the image takes as long as the network makes it
	root, err := moduleRoot()
	if err != nil {
		return nil, err
	}
	name := fmt.Sprint("test-", os.Getpid())
	script := func(verb string) []string {
		return []string{"env", "WEFT_PEER=" + name, filepath.Join(root, "test/interop/lab/linux-peer"), verb}
	}
	down, err := atExit(script("down")...)
	if err != nil {
		return nil, err
	}
	shutDown = down
	if _, err := output(command(ctx, script("up")...)); err != nil {
		return nil, err
	}

	ns := namespace("weft-peer-" + name)
	l := &Lab{
		Guest: &Host{name: "guest", link: "eth0", prefix: script("guest"), callbackNS: ns, callbackIP: "198.51.100.1"},
		Host:  ns.host("tap0"),
	}
	addAddrs := fmt.Sprintf("ip addr add %v dev eth0 && ip addr add %v dev eth0 nodad", guestPrefix4, guestPrefix6)
	_, err = output(l.Guest.Command(ctx, addAddrs))
	return l, err
}

// An Order says how the host's address relates to the guest's. RDS over TCP
// gives the two ends different roles by comparing them.
type Order struct {
	IPv6, HostLower bool
}

// Orders lists every Order.
var Orders = []Order{{false, true}, {false, false}, {true, true}, {true, false}}

func (o Order) String() string {
	family, side := "IPv4", "higher"
	if o.IPv6 {
		family = "IPv6"
	}
	if o.HostLower {
		side = "lower"
	}
	return family + "-" + side
}

// FreshAddrs gives the host an address that the guest has never met, and
// returns it with the guest's. Linux keeps RDS state for ever for each pair.
func (l *Lab) FreshAddrs(t testing.TB, o Order) (host, guest netip.Addr) {
	t.Helper()
	prefix := guestPrefix4
	if o.IPv6 {
		prefix = guestPrefix6
	}
	step := uint16(l.pairs.Add(1))
	if o.HostLower {
		step = -step
	}
	b := prefix.Addr().AsSlice()
	low := b[len(b)-2:]
	binary.BigEndian.PutUint16(low, binary.BigEndian.Uint16(low)+step)
	host, _ = netip.AddrFromSlice(b)
	l.Host.AddAddr(t, netip.PrefixFrom(host, prefix.Bits()))
	return host, prefix.Addr()
}
