//go:build interop

package interop

import (
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

func TestAllToAllAmong64Hosts(t *testing.T) {
	const size = 64
	addrs := make([][]netip.Prefix, size)
	for i := range addrs {
		for subnet := range byte(2) {
			addrs[i] = append(addrs[i], netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 18, subnet, byte(i + 1)}), 24))
		}
	}
	hosts := lab.Bridge(t, addrs)
	for _, name := range []string{"one path", "two paths"} {
		t.Run(name, func(t *testing.T) {
			nodes := make([]meshNode, size)
			for i, h := range hosts {
				var opts rdsagent.Options
				if name == "two paths" {
					opts.Paths = []netip.Addr{addrs[i][1].Addr()}
				}
				agent := rdsagent.Start(t, h, rdsagent.Weft, addrs[i][0].Addr())
				nodes[i] = meshNode{h, agent, agent.Bind(4000, opts)}
			}
			defer killTogether(nodes)
			measureMesh(t, nodes)
		})
	}
}

type meshNode struct {
	host   *lab.Host
	agent  *rdsagent.Agent
	socket *rdsagent.Socket
}

// killTogether spares the machine the survivors' attempts to reach those that went first.
func killTogether(nodes []meshNode) {
	var kills sync.WaitGroup
	for _, n := range nodes {
		kills.Go(n.agent.Kill)
	}
	kills.Wait()
}

// meetInGroups has each node exchange datagrams with all others of its group.
func meetInGroups(nodes []meshNode, groupSize int) {
	var calls []*rdsagent.Call
	for group := range slices.Chunk(nodes, groupSize) {
		var sockets []*rdsagent.Socket
		for _, n := range group {
			sockets = append(sockets, n.socket)
		}
		for _, s := range sockets {
			calls = append(calls, s.Meet(sockets, rdsagent.Stream{Count: 20, Sizes: []int{8, 61, 1500, 256, 8192}}))
		}
	}
	for _, call := range calls {
		call.Wait()
	}
}

// A footprint is what a node costs.
type footprint struct {
	lab.Usage
	live, kernel int64 // bytes of Go's heap and stacks, and of TCP's buffers
}

func footprints(t *testing.T, nodes []meshNode, peers int) []footprint {
	all := make([]footprint, len(nodes))
	for i, n := range nodes {
		var conns []lab.TCPConn
		lab.Await(t, "one connection to each peer", func() bool {
			conns = n.host.TCPConnsOfPort(t, rds.NodePort)
			return len(conns) == peers
		})
		all[i] = footprint{Usage: n.agent.Usage(t), live: n.agent.LiveMemory()}
		for _, c := range conns {
			all[i].kernel += c.Memory
		}
	}
	return all
}

func measureMesh(t *testing.T, nodes []meshNode) {
	peers := len(nodes) - 1
	meetInGroups(nodes, 2)
	few := footprints(t, nodes, 1)
	start := time.Now()
	meetInGroups(nodes, len(nodes))
	t.Logf("%d nodes met all to all in %v, over %d connections each", len(nodes), time.Since(start).Round(time.Millisecond), peers)
	logIdleCPU(t, nodes, "idle CPU, % of a core")
	many := footprints(t, nodes, peers)

	for _, row := range []struct {
		name string
		of   func(footprint) float64
	}{
		{"dials so far", func(f footprint) float64 { return float64(f.Dials) }},
		{"descriptors", func(f footprint) float64 { return float64(f.Descriptors) }},
		{"resident KiB", func(f footprint) float64 { return float64(f.Resident) / 1024 }},
		{"of which private", func(f footprint) float64 { return float64(f.Private) / 1024 }},
		{"live heap and stacks, KiB", func(f footprint) float64 { return float64(f.live) / 1024 }},
		{"kernel's TCP buffers, KiB", func(f footprint) float64 { return float64(f.kernel) / 1024 }},
	} {
		median, highest := overNodes(nodes, func(i int) float64 { return row.of(many[i]) })
		growth, _ := overNodes(nodes, func(i int) float64 { return (row.of(many[i]) - row.of(few[i])) / float64(peers-1) })
		t.Logf("%-26s median %6.0f, highest %6.0f, %6.1f more per peer", row.name, median, highest, growth)
	}

	for _, n := range nodes {
		n.socket.Watch()
	}
	logIdleCPU(t, nodes, "the same with PeerEvents")

	// A node with as many connections as peers, one to each, has no more.
	for _, n := range nodes {
		up := 0
		for _, c := range n.agent.Inspect().Connections {
			if c.State == "up" {
				up++
			}
		}
		if open := len(n.host.TCPConnsOfPort(t, rds.NodePort)); up != peers || open != peers {
			t.Errorf("%v has %d peers up and %d connections, want %d of each", n.socket, up, open, peers)
		}
	}
}

func logIdleCPU(t *testing.T, nodes []meshNode, name string) {
	const idle = 2 * time.Second
	time.Sleep(time.Second) // for the last work to end
	before := make([]time.Duration, len(nodes))
	for i, n := range nodes {
		before[i] = n.agent.Usage(t).CPU
	}
	time.Sleep(idle)
	median, highest := overNodes(nodes, func(i int) float64 {
		return 100 * (nodes[i].agent.Usage(t).CPU - before[i]).Seconds() / idle.Seconds()
	})
	t.Logf("%-26s median %6.3f, highest %6.3f", name, median, highest)
}

func overNodes(nodes []meshNode, value func(i int) float64) (median, highest float64) {
	values := make([]float64, len(nodes))
	for i := range values {
		values[i] = value(i)
	}
	slices.Sort(values)
	return values[len(values)/2], values[len(values)-1]
}
