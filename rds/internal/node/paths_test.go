package node

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

func parseAddrs(list string) (addrs []netip.Addr) {
	for field := range strings.FieldsSeq(list) {
		addrs = append(addrs, netip.MustParseAddr(field))
	}
	return addrs
}

func TestPathsArePairedByNetwork(t *testing.T) {
	for _, test := range []struct{ why, ours, theirs, want string }{
		{"no paths", "10.0.0.1", "10.9.0.2", "10.0.0.1>10.9.0.2"},
		{"only ours", "10.0.0.1 10.1.0.1", "10.0.0.2", "10.0.0.1>10.0.0.2 10.1.0.1>10.0.0.2"},
		{"only theirs", "10.0.0.1", "10.0.0.2 10.1.0.2", "10.0.0.1>10.0.0.2 10.0.0.1>10.1.0.2"},
		{
			"listed in another order", "10.0.0.1 10.1.0.1 10.2.0.1", "10.0.0.2 10.2.0.2 10.1.0.2",
			"10.0.0.1>10.0.0.2 10.1.0.1>10.1.0.2 10.2.0.1>10.2.0.2",
		},
		{
			"a tie goes by position", "10.0.0.1 10.1.0.1 10.2.0.1", "192.168.0.2 192.168.1.2 192.168.2.2",
			"10.0.0.1>192.168.0.2 10.1.0.1>192.168.1.2 10.2.0.1>192.168.2.2",
		},
		{
			"IPv6, in either half", "fd00::1 fd01::1:1 fd01::2:1", "fd00::2 fd01::2:2 fd01::1:2",
			"fd00::1>fd00::2 fd01::1:1>fd01::1:2 fd01::2:1>fd01::2:2",
		},
	} {
		var got []string
		for _, r := range pair(parseAddrs(test.ours), parseAddrs(test.theirs)) {
			got = append(got, r.local.String()+">"+r.remote.String())
		}
		if !slices.Equal(got, strings.Fields(test.want)) {
			t.Errorf("%s: got %v, want %v", test.why, got, test.want)
		}
	}
}

func TestBothEndsFindTheSameRoutesAndUseEveryAddress(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{10, rapid.ByteMax(3).Draw(t, "network"), 0, rapid.Byte().Draw(t, "host")})
	})
	node := rapid.SliceOfNDistinct(addr, 1, 1+wire.MaxPaths, rapid.ID)
	rapid.Check(t, func(t *rapid.T) {
		ours, theirs := node.Draw(t, "ours"), node.Draw(t, "theirs")
		routes, back := pair(ours, theirs), pair(theirs, ours)
		locals, remotes := map[netip.Addr]bool{}, map[netip.Addr]bool{}
		for i, r := range routes {
			if locals[r.local], remotes[r.remote] = true, true; slices.Index(routes, r) != i || !slices.Contains(back, route{r.remote, r.local}) {
				t.Fatalf("%v is repeated in %v, or missing from %v", r, routes, back)
			}
		}
		if routes[0] != (route{ours[0], theirs[0]}) || len(locals) != len(ours) || len(remotes) != len(theirs) {
			t.Fatalf("the routes are %v", routes)
		}
	})
}
