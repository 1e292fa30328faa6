//go:build interop

package interop

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/testcert"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// A sharedMeeting is a meeting whose Weft process is attached to a node that another one hosts.
type sharedMeeting struct {
	*meeting
	host   *rdsagent.Agent
	inHost *rdsagent.Socket
}

// eachAttached runs test for both orders of addresses.
func eachAttached(t *testing.T, test func(t *testing.T, m sharedMeeting)) {
	for _, order := range bothOrders {
		t.Run(order.String(), func(t *testing.T) {
			m := sharedMeeting{meeting: meet(t, order)}
			m.host = rdsagent.Start(t, m.Host, rdsagent.Weft, m.weft.IP)
			m.inHost = m.host.Bind(3000, rdsagent.Options{})
			test(t, m)
		})
	}
}

func (m sharedMeeting) checkRelayed(t *testing.T) {
	t.Helper()
	if c := m.weft.Connection(m.linux.IP); !c.Relayed || !m.host.Hosts() {
		t.Errorf("the attached process has connection %+v, want the host's", c)
	}
	client, server := connection(m.weft.IP, m.linux.IP)
	if conns := m.Host.TCPConns(t, client, server); len(conns) != 1 {
		t.Errorf("got connections %+v, want one", conns)
	}
}

func TestKernelWithAttachedProcess(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *meeting, rdsagent.Stack){
		"ping": pingKernel, "datagrams": sendEverySize, "congestion": congestAndClear,
	} {
		for _, first := range []rdsagent.Stack{rdsagent.Weft, rdsagent.Linux} {
			t.Run(name+"/"+string(first)+"-first", func(t *testing.T) {
				eachAttached(t, func(t *testing.T, m sharedMeeting) {
					test(t, m.meeting, first)
					m.checkRelayed(t)
				})
			})
		}
	}
	t.Run("resets", func(t *testing.T) {
		eachAttached(t, func(t *testing.T, m sharedMeeting) {
			streamAcrossResets(t, m.meeting, 8000)
			m.checkRelayed(t)
		})
	})
}

// Linux has no flows, so what the host had taken cannot be sent again safely.
func TestKernelOutlivesTheHostingProcess(t *testing.T) {
	eachAttached(t, func(t *testing.T, m sharedMeeting) {
		m.Host.Throttle(t, 8)
		weft, linux := m.weft.Bind(4000, rdsagent.Options{}), m.linux.Bind(5000, rdsagent.Options{})
		few := rdsagent.Stream{Count: 100, Sizes: mixedSizes}
		transfer(t, linux, weft, few)
		transfer(t, m.inHost, linux, few)

		endless := bulk.Part(0, 100*bulk.Count)
		send := weft.Send(linux, endless)
		linux.Receive(weft, endless.Part(0, head)).Wait()
		rest := linux.ReceiveUntilEmpty(weft, endless.Part(head, endless.Count-head))
		m.checkRelayed(t)
		m.host.Kill()
		checkReport(t, weft, linux, send.WaitReport(), head, rest)

		if !m.weft.Hosts() {
			t.Error("the survivor does not host the node")
		}
		transfer(t, linux, weft, few.Next(100))
		transfer(t, weft, linux, few.Next(100))
	})
}

func TestKernelIsSparedRDMA(t *testing.T) {
	eachAttached(t, func(t *testing.T, m sharedMeeting) {
		linux := m.linux.Bind(5000, rdsagent.Options{})
		for _, weft := range []*rdsagent.Socket{m.weft.Bind(4000, rdsagent.Options{}), m.inHost} {
			// The first call of all comes before anyone knows what the peer is.
			for range 2 {
				weft.WriteBlind(linux).WaitRefusal(syscall.EOPNOTSUPP)
				weft.SendCookie(linux).WaitRefusal(syscall.EOPNOTSUPP)
				// Anything that had slipped out would arrive ahead of these.
				transfer(t, weft, linux, rdsagent.Stream{Count: 10, Sizes: mixedSizes})
			}
		}
		m.checkRelayed(t)
	})
}

func TestKernelTalksToNodeWithPaths(t *testing.T) {
	for _, order := range bothOrders {
		t.Run(order.String(), func(t *testing.T) {
			m := meet(t, order)
			second, _ := m.FreshAddrs(t, order)
			weft := m.weft.Bind(4000, rdsagent.Options{Paths: []netip.Addr{second}}).Watch()
			linux := m.linux.Bind(5000, rdsagent.Options{})
			client, server := connection(m.weft.IP, m.linux.IP)
			stream := rdsagent.Stream{Count: 100, Sizes: mixedSizes}
			transfer(t, linux, weft, stream)
			transfer(t, weft, linux, stream)

			// Linux would take the second address for another host, so Weft must wait for the first.
			heal := lab.Partition(t, m.Host)
			stream = stream.Next(100)
			weft.Send(linux, stream).Wait()
			time.Sleep(500 * time.Millisecond)
			m.Host.ResetTCP(t, client, server)
			heal()
			linux.Receive(weft, stream).Wait()
			transfer(t, linux, weft, stream)
			awaitEvents(t, weft, rds.PeerUp)
		})
	}
}

func TestKernelIsRefusedByNodeWithTLS(t *testing.T) {
	for _, order := range bothOrders {
		t.Run(order.String(), func(t *testing.T) {
			m := meet(t, order)
			files := testcert.NewCA(t).Issue(m.weft.IP).Write(t.TempDir(), "node")
			weft := m.weft.Bind(4000, rdsagent.Options{TLS: files, Timeout: 2 * time.Second}).Watch()
			linux := m.linux.Bind(5000, rdsagent.Options{})
			one := rdsagent.Stream{Count: 1, Sizes: mixedSizes}

			m.linux.Bind(5001, rdsagent.Options{}).Send(weft, one) // may wait for ever
			weft.Send(linux, one).Wait()
			report := weft.Flush().WaitReport().Report
			if report == nil || report.NotDelivered != 1 {
				t.Fatalf("the sender was told %+v, want one datagram not delivered", report)
			}
			t.Log(report.Text)
			linux.ReceiveNothing(100 * time.Millisecond).Wait()
			weft.ReceiveNothing(100 * time.Millisecond).Wait()
			awaitEvents(t, weft)
		})
	}
}
