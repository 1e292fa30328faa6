package verbs_test

import (
	"syscall"
	"testing"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

// serveWithFewDescriptors accepts until Accept fails, which it must not.
func serveWithFewDescriptors(parent *process) {
	t := parent.t
	listener := t.Host().Listen(cm.SpaceTCP, t.Target.Listen)
	limit := uint64(t.Descriptors() + 16)
	t.Must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: limit, Max: limit}))
	parent.tell(listener.Addr().String())
	for {
		conn, err := listener.Accept(t.Context(), cm.Params{Prepare: func(c *cm.Conn) error { return c.QP.PostRecv(verbs.RecvWR{}, verbs.RecvWR{}) }})
		t.Must(err)
		go func() {
			<-conn.Done()
			_ = conn.Close() // it has nothing that could be busy
		}()
	}
}

func TestAServerOutlastsAShortageOfDescriptors(t *testing.T) {
	rig.OnEach(t, []rig.Target{rig.SharedMemory.ThroughCM(), rig.Network.ThroughCM()}, func(t *rig.T) {
		child := startChild(t, serveWithFewDescriptors)
		var address string
		child.hear(&address)
		var hosts []*rig.Host
		var conns []*cm.Conn
		for {
			host := t.Host() // a device each, since each takes the server's descriptors
			conn, err := cm.Config{Device: host.Device}.Dial(t.Context(), address, cm.Params{})
			if err != nil {
				break
			}
			// The server may run out just after the handshake.
			t.Must(conn.QP.PostSend(verbs.SendWR{}))
			if _, err := conn.CQ.Next(t.Context()); err != nil {
				t.Must(conn.Close())
				break
			}
			hosts, conns = append(hosts, host), append(conns, conn)
			t.Want(len(conns) < 100, "the server's descriptors do not run out")
		}
		t.Want(len(conns) > 0, "nobody got in")
		for i, conn := range conns {
			t.Must(conn.QP.PostSend(verbs.SendWR{}))
			t.Must(rig.ErrOf(conn.CQ.Next(t.Context())))
			for _, closeIt := range []func() error{conn.Close, hosts[i].PD.Close, hosts[i].Device.Close} {
				t.Must(closeIt())
			}
		}
		config := cm.Config{Device: t.Host().Device}
		t.Eventually("the server takes clients again", func() bool {
			conn, err := config.Dial(t.Context(), address, cm.Params{})
			if err != nil {
				return false
			}
			defer conn.Close()
			return conn.QP.PostSend(verbs.SendWR{}) == nil && rig.ErrOf(conn.CQ.Next(t.Context())) == nil
		})
	})
}
