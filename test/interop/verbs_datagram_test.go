//go:build interop

package interop

import (
	"net/netip"
	"testing"

	"github.com/weft-rdma/weft/test/interop/internal/verbsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
	"github.com/weft-rdma/weft/verbs"
)

// weftHosts returns two namespaces that have the family's addresses.
func weftHosts(t *testing.T, f family) (a, b *lab.Host) {
	t.Helper()
	a, b = lab.Pair(t)
	subnetBits := f.host.BitLen() - 8
	a.AddAddr(t, netip.PrefixFrom(f.host, subnetBits))
	b.AddAddr(t, netip.PrefixFrom(f.guest, subnetBits))
	return a, b
}

func TestDatagramsBetweenHosts(t *testing.T) {
	const (
		group = "ff12:401b::1"
		mtu   = 4096 // more than the link's, so IP fragments it
	)
	for _, f := range []family{ipv4, ipv6} {
		t.Run(f.name, func(t *testing.T) {
			a, b := weftHosts(t, f)
			near := verbsagent.StartWeft(t, a, f.host, "WEFT_ADDR="+f.host.String())
			neighbour := verbsagent.StartWeft(t, a, f.host, "WEFT_ADDR="+f.host.String())
			far := verbsagent.StartWeft(t, b, f.guest, "WEFT_ADDR="+f.guest.String())
			recluse := verbsagent.StartWeft(t, b, f.guest) // with no address, it is out of the network's reach
			at := map[*verbsAgent]verbsagent.Destination{}
			for _, agent := range []*verbsAgent{near, neighbour, far, recluse} {
				at[agent] = agent.OpenDatagram(group)
				for range 8 {
					agent.Receive(0, verbs.GRHLen+mtu)
				}
			}
			everyone := verbsagent.Destination{GID: group, QPN: verbs.MulticastQPN}

			// Each datagram has its own size, so one that is repeated or astray spoils a later step.
			for i, step := range []struct {
				from  *verbsAgent
				to    verbsagent.Destination
				reach []*verbsAgent
			}{
				{near, at[far], []*verbsAgent{far}},
				{far, at[neighbour], []*verbsAgent{neighbour}},
				{near, everyone, []*verbsAgent{near, neighbour, far}},
				{recluse, everyone, []*verbsAgent{recluse, far}},
				{far, everyone, []*verbsAgent{near, neighbour, far, recluse}},
				{far, everyone, []*verbsAgent{near, neighbour, far, recluse}},
			} {
				size, message := mtu-i, scramble(step.from)[2*mtu:]
				step.from.Aim(step.to)
				step.from.Post(request{Op: verbs.OpSend, Offset: 2 * mtu, Len: size})
				lengths := map[*verbsAgent]int{step.from: step.from.Complete()}
				for _, agent := range step.reach {
					// A sender that is a member has two completions, of which the receive is the longer.
					if got := max(lengths[agent], agent.Complete()); got != verbs.GRHLen+size {
						t.Fatalf("step %d: %v received %d bytes, want %d", i, at[agent], got, verbs.GRHLen+size)
					}
					if string(agent.Load()[verbs.GRHLen:][:size]) != string(message[:size]) {
						t.Fatalf("step %d: %v received the wrong bytes", i, at[agent])
					}
				}
			}
		})
	}
}
