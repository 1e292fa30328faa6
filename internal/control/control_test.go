package control

import (
	"net"
	"net/netip"
	"strings"
	"testing"
)

// ends is a connection that has nothing but its addresses.
type ends struct {
	net.Conn
	local, remote string
}

func (e ends) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(e.local)) }
func (e ends) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(e.remote))
}

func TestDeviceConfig(t *testing.T) {
	for _, c := range []struct {
		why, setting, local, remote, want string
	}{
		{"the peer is this host", "", "127.0.0.1:1", "127.9.9.9:2", ""},
		{"the peer is another", "", "203.0.113.1:1", "203.0.113.2:2", "203.0.113.1"},
		{"a listener for both families", "", "[::ffff:203.0.113.1]:1", "[::ffff:203.0.113.2]:2", "203.0.113.1"},
		{"IPv6", "", "[2001:db8:f::1]:1", "[2001:db8:f::2]:2", "2001:db8:f::1"},
		{"the user has chosen", "eth1", "203.0.113.1:1", "203.0.113.2:2", ""},
	} {
		t.Setenv("WEFT_ADDR", c.setting)
		if got, err := DeviceConfig(ends{local: c.local, remote: c.remote}); got.Addr != c.want || err != nil {
			t.Errorf("%s: Addr is %q, %v; want %q", c.why, got.Addr, err, c.want)
		}
	}
}

func TestALinkLocalConnectionGivesNoAddress(t *testing.T) {
	t.Setenv("WEFT_ADDR", "")
	_, err := DeviceConfig(ends{local: "[fe80::f1%eth0]:1", remote: "[fe80::f2%eth0]:2"})
	if err == nil || !strings.Contains(err.Error(), "fe80::f2%eth0 is link-local") {
		t.Errorf("got %v", err)
	}
}
