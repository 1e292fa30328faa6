//go:build interop

package interop

import (
	"strings"
	"testing"

	"github.com/weft-rdma/weft/test/interop/internal/verbsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
	"github.com/weft-rdma/weft/verbs"
)

// An offence is a request that its target must answer with a Terminate.
type offence struct {
	name      string
	request   func(target *verbsAgent) request
	cause     string // what Weft's error says, at either end
	terminate fields // the layer, type and code of RFC 5040, 7.2
}

var offences = []offence{
	{
		"write-with-bad-key",
		func(a *verbsAgent) request { return request{Op: verbs.OpWrite, Len: 100, Remote: badKey(a)} },
		"key", fields{"term_layer": 1, "term_etype_ddp": 1, "term_errcode_ddp_tagged": 0},
	}, {
		"read-with-bad-key",
		func(a *verbsAgent) request { return request{Op: verbs.OpRead, Len: 100, Remote: badKey(a)} },
		"key", fields{"term_layer": 0, "term_etype_rdma": 1, "term_errcode_rdma": 0},
	}, {
		"write-past-the-end",
		func(a *verbsAgent) request {
			return request{Op: verbs.OpWrite, Len: 100, Remote: a.Region.Plus(verbsagent.MemorySize - 99)}
		},
		"outside the region", fields{"term_layer": 1, "term_etype_ddp": 1, "term_errcode_ddp_tagged": 1},
	}, {
		"send-with-no-receive",
		func(*verbsAgent) request { return request{Op: verbs.OpSend, Len: 100} },
		"no receive", fields{"term_layer": 1, "term_etype_ddp": 2, "term_errcode_ddp_untagged": 2},
	},
}

func TestSiwTerminate(t *testing.T) {
	l := startSiw(t)
	for _, o := range offences {
		t.Run(o.name, func(t *testing.T) {
			l.eachRole(t, ipv4, "offends", func(t *testing.T, offender, target *verbsAgent) {
				l.testTerminate(t, offender, target, o)
			})
		})
	}
}

func (l siwLab) testTerminate(t *testing.T, offender, target *verbsAgent, o offence) {
	memory := map[*verbsAgent][]byte{offender: scramble(offender), target: scramble(target)}
	stop := l.Host.Capture(t, ipv4.guest)
	connect(t, offender, target, usualOffer, usualOffer)
	r := o.request(target)
	offender.Post(r)
	for a := range memory {
		if orderly, cause := checkEnded(t, a); a.IsWeft && (orderly || !strings.Contains(cause, o.cause)) {
			t.Errorf("Weft's connection ended with %q, want a fault that says %q", cause, o.cause)
		}
	}
	// The other requests are complete once they are sent.
	if c := offender.Poll(); r.Op == verbs.OpRead && offender.IsWeft &&
		(c.Status != verbs.StatusRemoteAccess || !strings.Contains(c.Cause, o.cause)) {
		t.Errorf("the Read ended with %+v, want a remote access error that says %q", c, o.cause)
	}

	report := decode(t, stop(), 3)
	checkSent(t, report, target, 1, message(rdmapTerminate, fields{"qn": 2, "msn": 1}))
	if target.IsWeft {
		checkSent(t, report, target, 1, o.terminate)
		lab.Await(t, "siw's queue pair to fail", func() bool { return offender.Query().State == verbs.StateError })
		// This shows that siw acted on the Terminate, and not only on the end of the connection.
		if log := l.Guest.Run(t, "dmesg", "--read-clear"); strings.Count(log, "got TERMINATE") != 1 || strings.Contains(log, "bogus") {
			t.Errorf("the kernel did not log one good Terminate:\n%s", log)
		}
	}
	for a, want := range memory {
		checkMemory(t, a, want)
	}
}
