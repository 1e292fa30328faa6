package soft

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/internal/provider"
)

func TestResolve(t *testing.T) {
	addr := netip.MustParseAddr
	byGID := func(ip string) provider.AHAttr { return provider.AHAttr{LID: 1, GID: provider.GIDOf(addr(ip))} }
	byLID := func(ip string) provider.AHAttr { return provider.AHAttr{LID: provider.LIDOf(addr(ip))} }
	plain := &device{self: newIdentity(netip.Addr{})}
	routed := &device{self: newIdentity(addr("203.0.113.1"))}
	unshared := &device{self: newIdentity(addr("127.0.0.1")), config: Config{DisableSharedMemory: true}}
	const sharedMemory = "invalid IP"
	for _, c := range []struct {
		from *device
		dest provider.AHAttr
		want string // the address, or part of the error
	}{
		{plain, provider.AHAttr{LID: plain.self.lid}, sharedMemory},
		{plain, provider.AHAttr{GID: plain.self.gid}, sharedMemory},
		{plain, byGID("127.0.0.9"), sharedMemory},
		{plain, byLID("127.0.0.1"), sharedMemory},
		{plain, byGID("203.0.113.2"), "set WEFT_ADDR"},
		{plain, byGID("fe80::1"), "set WEFT_ADDR"},
		{plain, provider.AHAttr{LID: lastIPLID + 1 + (plain.self.lid-lastIPLID)%(lastUnicastLID-lastIPLID)}, "set WEFT_ADDR"},
		{plain, provider.AHAttr{}, "not a unicast LID"},
		{plain, byGID("ff02::1"), "multicast"},
		{routed, byGID("203.0.113.1"), sharedMemory},
		{routed, provider.AHAttr{LID: plain.self.lid}, sharedMemory},
		{routed, byGID("203.0.113.2"), "203.0.113.2"},
		{routed, byLID("203.0.112.255"), "203.0.112.255"},
		{routed, byGID("2001:db8:ffff::1"), "cannot be reached"},
		{unshared, byLID("127.0.0.1"), "127.0.0.1"},
		{unshared, byGID("203.0.113.2"), "set WEFT_ADDR"},
		{unshared, provider.AHAttr{GID: plain.self.gid}, "WEFT_SHM"},
	} {
		ip, err := c.from.resolve(c.dest)
		if err == nil && ip.String() != c.want || err != nil && (!strings.Contains(err.Error(), c.want) || c.want[0] <= '9') {
			t.Errorf("from %v to %+v: got %v, %v; want %s", c.from.self.gid, c.dest, ip, err, c.want)
		}
	}
}
