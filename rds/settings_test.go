package rds_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

func justThese(hosts ...netip.Addr) (prefixes []netip.Prefix) {
	for _, host := range hosts {
		prefixes = append(prefixes, netip.PrefixFrom(host, host.BitLen()))
	}
	return prefixes
}

// tryListen binds a socket and closes it again.
func tryListen(config rds.Config, host netip.Addr) error {
	c, err := config.Listen(anyPort(host).String())
	if err != nil {
		return err
	}
	return c.Close()
}

func TestSettingsThatDifferFromTheNodesFailListen(t *testing.T) {
	for name, start := range map[string]func(*testing.T, netip.AddrPort, rds.Config) *puppet{"here": localPuppet, "apart": startPuppet} {
		t.Run(name, func(t *testing.T) {
			strict, plain, x, y := newHost(), newHost(), newHost(), newHost()
			paths, allow := []netip.Addr{newHost()}, justThese(x, y)
			start(t, anyPort(strict), rds.Config{Paths: paths, Allow: allow})
			start(t, anyPort(plain), rds.Config{})
			for _, test := range []struct {
				host   netip.Addr
				config rds.Config
				hint   string
			}{
				{strict, rds.Config{Paths: paths}, "allow"},
				{strict, rds.Config{Paths: paths, Allow: justThese(x)}, "allow"},
				{strict, rds.Config{Paths: paths, Allow: justThese(x, y, newHost())}, "allow"},
				{strict, rds.Config{Allow: allow}, "path"},
				{strict, rds.Config{Paths: []netip.Addr{newHost()}, Allow: allow}, "path"},
				{plain, rds.Config{Allow: allow}, "allow"},
				{plain, rds.Config{Paths: []netip.Addr{newHost()}}, "path"},
			} {
				if err := tryListen(test.config, test.host); !errors.Is(err, rds.ErrNodeSettings) || !strings.Contains(strings.ToLower(err.Error()), test.hint) {
					t.Errorf("%+v: got %v, want ErrNodeSettings mentioning %q", test.config, err, test.hint)
				}
				if test.host == strict { // what is unset, a standalone node may set
					_, err := test.config.ListenNode(test.host.String())
					wantError(t, err, rds.ErrNodeSettings)
				}
			}
			must(t, tryListen(rds.Config{Paths: paths, Allow: justThese(y, x, y)}, strict)) // the same set
		})
	}
}

func TestUnsetSettingsAreAStandaloneNodesAndOutliveIt(t *testing.T) {
	p := path{newHost(), newHost(), overTCP}
	settings := rds.Config{Paths: []netip.Addr{newHost()}, Allow: justThese(p.to)}
	node := startNode(t, p.from, settings)
	wantError(t, tryListen(rds.Config{Allow: justThese(newHost())}, p.from), rds.ErrNodeSettings)
	must(t, tryListen(rds.Config{Allow: settings.Allow}, p.from))

	a, friend := p.sender(t), p.receiver(t)
	stranger := listen(t, rds.Config{DisableSharedMemory: true, Timeout: 100 * time.Millisecond}, anyPort(newHost()))
	for _, role := range []string{"attached", "host"} {
		eventually(t, "this process is "+role, func() bool { return ownNode(p.from).Role == role })
		if n := ownNode(p.from); !slices.Equal(n.Paths, settings.Paths) || !slices.Equal(n.Allow, settings.Allow) {
			t.Fatalf("got %+v, want the settings %+v", n, settings)
		}
		wantShutOut(t, a, stranger)
		exchange(t, friend, a)
		node.kill()
	}
}

func TestAStricterStandaloneNodeShutsOutAnEarlierPeer(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		a := p.sender(t)
		p.config.Timeout = 500 * time.Millisecond
		stranger := p.receiver(t)
		exchange(t, stranger, a)
		must(t, stranger.Flush(within(t, patience)))
		startNode(t, p.from, rds.Config{Allow: justThese(newHost())})
		eventually(t, "this process is attached", func() bool { return ownNode(p.from).Role == "attached" })
		wantShutOut(t, a, stranger)
	})
}

// hostStubbornly plays a host that takes guests, and gives way to nobody.
func hostStubbornly(t *testing.T, addr netip.Addr, terms relay.Terms) {
	claim, err := relay.Claim(addr)
	must(t, err)
	t.Cleanup(func() { claim.Close() })
	go sock.Serve(claim.AcceptUnix, func(c *net.UnixConn) {
		defer c.Close()
		_ = relay.Say(c, terms) // if it fails, so does Hear
		if request, err := relay.Hear[relay.Request](c); err != nil || request.TakeOver != nil {
			_ = relay.Say(c, struct{ Reason string }{"it will not"})
		} else if pipe, err := relay.Offer(c); err == nil {
			t.Cleanup(pipe.Close)
		}
	})
}

func TestAListenNodeThatIsRefusedLendsNothing(t *testing.T) {
	addr, strict := newHost(), rds.Config{Allow: justThese(newHost())}
	hostStubbornly(t, addr, relay.Terms{Allow: strict.Allow})
	listen(t, strict, anyPort(addr))
	_, err := strict.ListenNode(addr.String())
	wantError(t, err, rds.ErrNodeTaken)
	wantError(t, tryListen(rds.Config{}, addr), rds.ErrNodeSettings)
}

// wantShutOut checks that nothing passes either way. The stranger must have a short Timeout.
func wantShutOut(t *testing.T, c, stranger *rds.Conn) {
	t.Helper()
	_, err := c.WriteTo(nil, stranger.LocalAddr())
	wantError(t, err, syscall.EACCES)
	must(t, sized(1).send(stranger, c.LocalAddrPort(), 0, 1))
	if report := wantReport(t, stranger.Flush(within(t, patience))); report.NotDelivered != 1 {
		t.Fatal(report)
	}
	wantSilence(t, c)
}

func TestAllowShutsOutOtherPeersButNotTheOwnAddress(t *testing.T) {
	onEachHostedPath(t, func(t *testing.T, p path) {
		friend, impatient := listen(t, p.config, anyPort(newHost())), p
		p.config.Allow, impatient.config.Timeout = justThese(friend.LocalAddrPort().Addr()), 100*time.Millisecond
		a := p.sender(t)
		wantShutOut(t, a, impatient.receiver(t))
		exchange(t, friend, a)
		exchange(t, a, friend)
		exchange(t, p.sender(t), a)
	})
}

func TestPathsInTheEnvironmentAsPeopleTypeThem(t *testing.T) {
	x, y := orderedHosts()
	for format, want := range map[string][]netip.Addr{
		"%.0s%.0s":          nil,
		" %.0s%.0s\r":       nil,
		"%s%.0s":            {x},
		"%s,%s":             {x, y},
		" %s , %s\r\n":      {x, y},
		"%s,%s,":            {x, y},
		"::ffff:%s,%s":      {x, y},
		"%[1]s,%[2]s,%[1]s": {x, y},
	} {
		value := fmt.Sprintf(format, x, y)
		t.Setenv("WEFT_PATHS", value)
		c, err := rds.Listen(anyPort(newHost()).String())
		if err != nil {
			t.Errorf("WEFT_PATHS=%q: %v", value, err)
			continue
		}
		if got := ownNode(c.LocalAddrPort().Addr()).Paths; !slices.Equal(got, want) {
			t.Errorf("WEFT_PATHS=%q gave %v, want %v", value, got, want)
		}
		must(t, c.Close())
	}
	for _, value := range []string{"127.0.0.256", "127.0.0.2:16385", "127.0.0.0/8"} {
		t.Setenv("WEFT_PATHS", value)
		if err := tryListen(rds.Config{}, newHost()); err == nil || !strings.Contains(err.Error(), "WEFT_PATHS") || !strings.Contains(err.Error(), value) {
			t.Errorf("WEFT_PATHS=%q gave %v", value, err)
		}
	}
}

func TestBadNodeSettingsAreRefused(t *testing.T) {
	var eight []netip.Addr
	for range 8 {
		eight = append(eight, newHost())
	}
	for hint, config := range map[string]rds.Config{
		"7 paths":    {Paths: eight},
		"missing":    {Paths: []netip.Addr{{}}},
		"0.0.0.0":    {Paths: []netip.Addr{netip.IPv4Unspecified()}},
		"IP version": {Paths: []netip.Addr{netip.IPv6Loopback()}},
		"Allow[0]":   {Allow: []netip.Prefix{{}}},
	} {
		if err := tryListen(config, newHost()); !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), hint) {
			t.Errorf("got %v, want EINVAL mentioning %q", err, hint)
		}
	}
	must(t, tryListen(rds.Config{Paths: eight[:7]}, newHost()))

	taken := listen(t, rds.Config{}, anyPort(newHost())).LocalAddrPort().Addr()
	wantError(t, tryListen(rds.Config{Paths: []netip.Addr{taken}}, newHost()), syscall.EADDRINUSE)
}

func TestAListenNodeThatCannotHaveThePortLendsNothing(t *testing.T) {
	addr, strict := newHost(), rds.Config{Allow: justThese(newHost())}
	foreign, err := net.Listen("tcp", netip.AddrPortFrom(addr, rds.NodePort).String())
	must(t, err)
	defer foreign.Close()
	listen(t, strict, anyPort(addr))
	wantError(t, tryListen(rds.Config{}, addr), rds.ErrNodeSettings)
	_, err = strict.ListenNode(addr.String())
	wantError(t, err, rds.ErrNodeTaken)
	wantError(t, tryListen(rds.Config{}, addr), rds.ErrNodeSettings)
}
