//go:build interop

package interop

import (
	"bytes"
	"net/netip"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/test/interop/internal/verbsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
	"github.com/weft-rdma/weft/verbs"
)

// A family is the two ends of the lab's first link.
type family struct {
	name        string
	host, guest netip.Addr
}

var (
	ipv4 = family{"IPv4", netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")}
	ipv6 = family{"IPv6", netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")}
)

// A siwLab is the lab with siw switched on.
type siwLab struct {
	*lab.Lab
	agent string
}

func startSiw(t *testing.T) siwLab {
	t.Helper()
	l := lab.Linux(t)
	l.Guest.Run(t, "peer", "siw", "eth0")
	return siwLab{l, verbsagent.BuildSiw(t)}
}

// agents starts one of each kind. env holds Weft's settings.
func (l siwLab) agents(t *testing.T, f family, env ...string) (weft, siw *verbsAgent) {
	t.Helper()
	return verbsagent.StartWeft(t, l.Host, f.host, env...), verbsagent.StartSiw(t, l.Guest, f.guest, l.agent)
}

// eachRole runs test with each kind of agent as its first, in subtests such as "IPv4/siw-dials".
func (l siwLab) eachRole(t *testing.T, f family, role string, test func(t *testing.T, first, second *verbsAgent)) {
	t.Run(f.name+"/weft-"+role, func(t *testing.T) {
		weft, siw := l.agents(t, f)
		test(t, weft, siw)
	})
	t.Run(f.name+"/siw-"+role, func(t *testing.T) {
		weft, siw := l.agents(t, f)
		test(t, siw, weft)
	})
}

// mostPrivateData returns as much as can pass from an agent to the other kind. siw
// takes 252 bytes, but when it sends that many, its length field wraps to 0.
func mostPrivateData(from *verbsAgent) []byte {
	if from.IsWeft {
		return randomBytes(252)
	}
	return randomBytes(251)
}

func TestSiwPrivateData(t *testing.T) {
	l := startSiw(t)
	for _, f := range []family{ipv4, ipv6} {
		l.eachRole(t, f, "dials", func(t *testing.T, client, server *verbsAgent) {
			asked, granted := usualOffer, usualOffer
			asked.PrivateData, granted.PrivateData = mostPrivateData(client), mostPrivateData(server)
			connect(t, client, server, asked, granted)
		})
	}
}

func TestSiwRejectIsNotRefusal(t *testing.T) {
	startSiw(t).eachRole(t, ipv4, "dials", func(t *testing.T, client, server *verbsAgent) {
		port := freshPort()
		if outcome, _ := client.Dial(server.IP, port, usualOffer)(); outcome != verbsagent.Refused {
			t.Errorf("with no listener, %v was %s", client, outcome)
		}
		server.Listen(port)
		for _, reason := range [][]byte{[]byte("not today"), nil, mostPrivateData(server)} {
			wait := client.Dial(server.IP, port, usualOffer)
			server.Next()
			server.Reject(reason)
			if outcome, got := wait(); outcome != verbsagent.Rejected || !bytes.Equal(got, reason) {
				t.Errorf("%v was %s with %x, want rejected with %x", client, outcome, got, reason)
			}
		}
	})
}

func TestSiwReadLimits(t *testing.T) {
	startSiw(t).eachRole(t, ipv4, "dials", func(t *testing.T, client, server *verbsAgent) {
		// Powers of two, to which siw rounds its queues.
		connect(t, client, server, offer{IRD: 2, ORD: 16}, offer{IRD: 4, ORD: 8})
		wantClientORD := 4
		if !server.IsWeft {
			wantClientORD = 16 // siw raises its IRD to what the client asks for
		}
		c, s := client.Query(), server.Query()
		if c.ORD != wantClientORD || s.IRD != wantClientORD || c.IRD != 2 || s.ORD != 2 {
			t.Errorf("the client has IRD %d and ORD %d, and the server %d and %d; want 2 and %d, and the reverse",
				c.IRD, c.ORD, s.IRD, s.ORD, wantClientORD)
		}
		// A responder ends the connection if the excess is not held back.
		move(t, client, server, verbs.OpRead, 16<<10, 64)
		move(t, server, client, verbs.OpRead, 16<<10, 64)
	})
}

func TestSiwTransfers(t *testing.T) {
	l := startSiw(t)
	// An odd size has padding, and 1 MiB takes many segments.
	for f, sizes := range map[family][]int{ipv4: {0, 1 << 20}, ipv6: {1, 70001}} {
		l.eachRole(t, f, "dials", func(t *testing.T, client, server *verbsAgent) {
			connect(t, client, server, usualOffer, usualOffer)
			for _, size := range sizes {
				moveEachWay(t, client, server, size)
			}
		})
	}
}

func moveEachWay(t *testing.T, a, b *verbsAgent, size int) {
	t.Helper()
	for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead} {
		t.Logf("%v of %d bytes", op, size)
		move(t, a, b, op, size, 1)
		move(t, b, a, op, size, 1)
	}
}

func TestSiwRevision1(t *testing.T) {
	l := startSiw(t)
	weft, siw := l.agents(t, ipv4, "WEFT_MPA_REVISION=1")
	stop := l.Host.Capture(t, siw.IP)
	connect(t, weft, siw, offer{IRD: 8, ORD: 8, PrivateData: []byte("question")}, offer{IRD: 8, ORD: 8, PrivateData: []byte("answer")})
	moveEachWay(t, weft, siw, capturedSize)
	report := decode(t, stop(), capturedFPDUs)
	checkSent(t, report, weft, 1, fields{"rev": 1, "pdlength": uint64(len("question"))})
	checkSent(t, report, siw, 1, fields{"rev": 1, "pdlength": uint64(len("answer"))})
}

// checkEnded waits for the end of the connection at an agent, and checks that Weft's
// queue pair has failed. The state of siw's depends on how the connection ended.
func checkEnded(t *testing.T, a *verbsAgent) (orderly bool, cause string) {
	t.Helper()
	orderly, cause = a.End()
	if state := a.Query().State; a.IsWeft && state != verbs.StateError {
		t.Errorf("Weft's queue pair is in %v after the connection ended", state)
	}
	return orderly, cause
}

func TestSiwDisconnect(t *testing.T) {
	l := startSiw(t)
	for _, quitter := range []string{"client", "server"} {
		l.eachRole(t, ipv4, "quits-as-"+quitter, func(t *testing.T, quits, other *verbsAgent) {
			if quitter == "client" {
				connect(t, quits, other, usualOffer, usualOffer)
			} else {
				connect(t, other, quits, usualOffer, usualOffer)
			}
			quits.Receive(0, 8)
			other.Receive(0, 8)
			quits.Disconnect()
			for _, a := range []*verbsAgent{other, quits} {
				if orderly, cause := checkEnded(t, a); a.IsWeft && !orderly {
					t.Errorf("Weft took the disconnect for a fault: %s", cause)
				}
				if c := a.Poll(); c.Status != verbs.StatusFlushed {
					t.Errorf("%v's receive ended with %+v, want it flushed", a, c)
				}
			}
		})
	}
}

func TestSiwIsSparedWhatItLacks(t *testing.T) {
	startSiw(t).eachRole(t, ipv4, "dials", func(t *testing.T, client, server *verbsAgent) {
		connect(t, client, server, usualOffer, usualOffer)
		weft, siw := client, server
		if server.IsWeft {
			weft, siw = server, client
		}
		for _, op := range []verbs.Opcode{verbs.OpFetchAdd, verbs.OpCompareSwap, verbs.OpSendImm, verbs.OpWriteImm, verbs.OpAtomicWrite} {
			err := weft.TryPost(request{Op: op, Len: 8, Remote: siw.Region})
			if err == nil || !strings.Contains(err.Error(), "not Weft") {
				t.Errorf("posting a %v gave %v, want an error which says that the peer is not Weft", op, err)
			}
		}
		move(t, weft, siw, verbs.OpWrite, 8, 1) // the connection is none the worse
	})
}
