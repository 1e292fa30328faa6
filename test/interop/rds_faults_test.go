//go:build interop

package interop

import (
	"net/netip"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// A route is a sending and a receiving host, each in a namespace of its own.
type route struct {
	from, to     *lab.Host
	fromIP, toIP netip.Addr
}

// eachRoute runs test with the sender's address lower, then higher, than the
// receiver's: only the lower one can repair the connection by itself.
func eachRoute(t *testing.T, test func(t *testing.T, r route)) {
	low, high := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	run := func(name string, fromIP, toIP netip.Addr) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			from, to := lab.Pair(t)
			from.AddAddr(t, netip.PrefixFrom(fromIP, 24))
			to.AddAddr(t, netip.PrefixFrom(toIP, 24))
			test(t, route{from: from, to: to, fromIP: fromIP, toIP: toIP})
		})
	}
	run("sender-lower", low, high)
	run("sender-higher", high, low)
}

// sockets binds a Weft socket at each end, and returns the receiver's process too.
func (r route) sockets(t *testing.T, timeout time.Duration) (sender, receiver *rdsagent.Socket, receiving *rdsagent.Agent) {
	t.Helper()
	opts := rdsagent.Options{Timeout: timeout}
	receiving = rdsagent.Start(t, r.to, rdsagent.Weft, r.toIP)
	return rdsagent.Start(t, r.from, rdsagent.Weft, r.fromIP).Bind(4000, opts), receiving.Bind(5000, opts), receiving
}

// bulk is about 30 MiB: more than Weft's and TCP's buffers hold together.
var bulk = rdsagent.Stream{Count: 10_000, Sizes: []int{8, 1000, 8192}}

// head is how much of bulk arrives before a fault.
const head = 200

func TestShortPartitionIsRepairedUnseen(t *testing.T) {
	// TCP's own retransmissions come after about 6 s and then 13 s, so waiting
	// for them is not enough to beat the timeout.
	const timeout, outage = 11 * time.Second, 7 * time.Second
	eachRoute(t, func(t *testing.T, r route) {
		r.from.Throttle(t, 100)
		sender, receiver, _ := r.sockets(t, timeout)
		send := sender.Send(receiver, bulk)
		receiver.Receive(sender, bulk.Part(0, head)).Wait()

		heal := lab.Partition(t, r.from, r.to)
		rest := receiver.Receive(sender, bulk.Part(head, bulk.Count-head))
		time.Sleep(outage)
		if rest.Done() {
			rest.Wait()
			t.Fatal("the stream ended before the partition did")
		}
		heal()

		send.Wait()
		rest.Wait()
		transfer(t, sender, receiver, bulk.Next(1))
	})
}

func TestLongPartitionIsReported(t *testing.T) {
	const timeout = 3 * time.Second
	eachRoute(t, func(t *testing.T, r route) {
		r.from.Throttle(t, 100)
		sender, receiver, _ := r.sockets(t, timeout)
		endless := bulk.Part(0, 100*bulk.Count)
		send := sender.Send(receiver, endless)
		receiver.Receive(sender, endless.Part(0, head)).Wait()
		rest := receiver.ReceiveUntilEmpty(sender, endless.Part(head, endless.Count-head))

		heal := lab.Partition(t, r.from, r.to)
		sent := send.WaitReport()
		heal()
		checkReport(t, sender, receiver, sent, head, rest)
		// Nothing of the failed flow turns up later.
		transfer(t, sender, receiver, endless.Next(100))
	})
}

// checkReport holds the report that ended a Send against what arrived: some
// datagrams earlier, and the others at rest, which is a ReceiveUntilEmpty.
func checkReport(t *testing.T, sender, receiver *rdsagent.Socket, sent rdsagent.Result, earlier int, rest *rdsagent.Call) {
	t.Helper()
	report := sent.Report
	if report == nil || report.Dst != receiver.Addr {
		t.Fatalf("the sender was told %+v, want a report about %v", report, receiver.Addr)
	}

	// The next write starts a new flow, which marks the end of the old one.
	sender.Send(receiver, rdsagent.Stream{Count: 1, Sizes: []int{0}}).Wait()
	sender.Flush().Wait()
	missing := sent.Count - earlier - rest.Wait().Count
	t.Logf("%d accepted, %d missing: %s", sent.Count, missing, report.Text)
	if missing < report.NotDelivered || missing > report.NotDelivered+report.InDoubt {
		t.Errorf("%d datagrams are missing, but the report has %d not delivered and %d in doubt",
			missing, report.NotDelivered, report.InDoubt)
	}
}

func TestStoppedReceiverIsWaitedFor(t *testing.T) {
	const timeout, pause = 2 * time.Second, 7 * time.Second
	for _, tc := range []struct {
		name          string
		before, after int // datagrams whose sending starts before and after the stop
	}{
		{"mid-stream", bulk.Count, 0}, // TCP's window closes
		{"trickle", head, 3},          // the receiver's kernel acknowledges everything
	} {
		t.Run(tc.name, func(t *testing.T) {
			eachRoute(t, func(t *testing.T, r route) {
				r.from.Throttle(t, 200)
				sender, receiver, process := r.sockets(t, timeout)
				stream := bulk.Part(0, tc.before+tc.after)
				send := sender.Send(receiver, stream.Part(0, tc.before))
				receiver.Receive(sender, stream.Part(0, head)).Wait()

				resume := process.Stop(t)
				if tc.after > 0 {
					send.Wait()
					sender.Send(receiver, stream.Part(tc.before, tc.after)).Wait()
				}
				flush := sender.Flush()
				time.Sleep(pause)
				if tc.after > 0 && flush.Done() {
					flush.Wait()
					t.Fatal("Flush took a stopped process's TCP for its socket")
				}
				resume()

				receiver.Receive(sender, stream.Part(head, stream.Count-head)).Wait()
				send.Wait()
				flush.Wait()
				transfer(t, sender, receiver, stream.Next(1))
			})
		})
	}
}
