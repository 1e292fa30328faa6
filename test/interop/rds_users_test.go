//go:build interop

package interop

import (
	"net/netip"
	"testing"

	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

const alice, bob = 60001, 60002 // user IDs

// exchangeBriefly runs an exchange for long enough that each operation meets each size.
func exchangeBriefly(client, server *rdsagent.Socket) {
	e := rdsagent.StartExchange(client, server)
	for range 10 {
		rdsagent.Advance(e)
	}
	e.Stop()
}

func TestUsersAttachToRootsNode(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		root := rdsagent.Start(t, r.from, rdsagent.Weft, r.fromIP)
		root.Bind(4000, rdsagent.Options{})
		remote := rdsagent.Start(t, r.to, rdsagent.Weft, r.toIP).Bind(5000, rdsagent.Options{})
		for i, uid := range []int{alice, bob} {
			user := rdsagent.StartAs(t, r.from, uid, r.fromIP)
			socket := user.Bind(4001+uint16(i), rdsagent.Options{})
			exchangeBriefly(socket, remote)
			exchangeBriefly(remote, socket)
			if c := user.Connection(r.toIP); !c.Relayed {
				t.Errorf("user %d has connection %+v, want root's", uid, c)
			}
		}
		if conns := r.to.TCPConnsOfPort(t, rds.NodePort); len(conns) != 1 {
			t.Errorf("got connections %+v, want one", conns)
		}
	})
}

// The host sees all that it relays, so nobody entrusts traffic to another user's, not even root.
func TestUsersDoNotAttachToEachOthersNode(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		host := rdsagent.StartAs(t, r.from, alice, r.fromIP)
		inHost := host.Bind(4000, rdsagent.Options{})
		remote := rdsagent.Start(t, r.to, rdsagent.Weft, r.toIP).Bind(5000, rdsagent.Options{})
		stream := rdsagent.Stream{Count: 10, Sizes: mixedSizes}
		transfer(t, inHost, remote, stream)
		for i, uid := range []int{bob, 0} {
			other := rdsagent.StartAs(t, r.from, uid, r.fromIP).Bind(4001+uint16(i), rdsagent.Options{})
			other.Send(remote, stream).WaitRefusal(rds.ErrNodeTaken)
			transfer(t, other, inHost, stream)
		}
		// Whatever had got through would arrive ahead of these.
		transfer(t, rdsagent.StartAs(t, r.from, alice, r.fromIP).Bind(4003, rdsagent.Options{}), remote, stream)
	})
}

// Neither may touch the other's memory, so the data goes through the ring.
func TestRDMABetweenUsersOfOneHost(t *testing.T) {
	h, ip := lab.Alone(t), netip.MustParseAddr("127.0.0.1")
	a := rdsagent.StartAs(t, h, alice, ip).Bind(4000, rdsagent.Options{})
	b := rdsagent.StartAs(t, h, bob, ip).Bind(4001, rdsagent.Options{})
	exchangeBriefly(a, b)
	exchangeBriefly(b, a)
}
