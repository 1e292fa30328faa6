//go:build interop

package interop

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/test/interop/internal/tshark"
	"github.com/weft-rdma/weft/test/interop/internal/verbsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
	"github.com/weft-rdma/weft/verbs"
)

// fields are what tshark should show in a frame. The values come from the RFCs, not from Weft's codecs.
type fields = map[string]uint64

// The opcodes of RFC 5040 and RFC 7306.
const (
	rdmapWrite          = 0
	rdmapReadRequest    = 1
	rdmapReadResponse   = 2
	rdmapSend           = 3
	rdmapTerminate      = 7
	rdmapImmediate      = 8
	rdmapAtomicRequest  = 10
	rdmapAtomicResponse = 11

	weftNote = 15 // reserved there
)

// decode checks that a capture has nothing malformed, and that it has so many FPDUs, all with a good CRC.
func decode(t *testing.T, file string, minFPDUs int) tshark.Report {
	t.Helper()
	report := tshark.Decode(t, file)
	for _, fault := range report.Faults[:min(10, len(report.Faults))] {
		t.Error(fault)
	}
	fpdus := 0
	for _, frame := range report.Frames {
		if _, ok := frame.Fields["ulpdulength"]; ok {
			fpdus++
		}
	}
	t.Logf("tshark found %d FPDUs and %d good CRCs", fpdus, report.GoodCRCs)
	if report.GoodCRCs < minFPDUs || report.GoodCRCs != fpdus {
		t.Errorf("want at least %d FPDUs, each with a good CRC", minFPDUs)
	}
	return report
}

func checkSent(t *testing.T, report tshark.Report, sender *verbsAgent, count int, want fields) {
	t.Helper()
	if got := report.Count(sender.IP, want); got != count {
		t.Errorf("%v at %v sent %d frames with %v, want %d", sender, sender.IP, got, want, count)
	}
}

// message is the last segment of a message.
func message(opcode uint64, more fields) fields {
	f := fields{"opcode": opcode, "last_flag": 1, "dv": 1, "version": 1}
	maps.Copy(f, more)
	return f
}

const (
	capturedSize  = 300_001
	capturedFPDUs = 2 * 3 * (capturedSize/(64<<10) + 1) // from moveEachWay, even if each is as large as MPA allows
)

// checkMoves checks for what moveEachWay sends with capturedSize.
func checkMoves(t *testing.T, report tshark.Report, a, b *verbsAgent) {
	t.Helper()
	for from, to := range map[*verbsAgent]*verbsAgent{a: b, b: a} {
		target := to.Region.Plus(targetOffset)
		checkSent(t, report, from, 1, fields{"opcode": rdmapSend, "qn": 0, "mo": 0, "last_flag": 0})
		checkSent(t, report, from, 1, fields{"opcode": rdmapWrite, "stag": uint64(target.RKey), "tagged_offset": target.Addr, "last_flag": 0})
		checkSent(t, report, from, 1, message(rdmapReadRequest,
			fields{"qn": 1, "rdmardsz": capturedSize, "srcstag": uint64(target.RKey), "srcto": target.Addr}))
		checkSent(t, report, to, 1, message(rdmapReadResponse, nil))
	}
}

func TestSiwCapture(t *testing.T) {
	l := startSiw(t)
	l.eachRole(t, ipv4, "dials", func(t *testing.T, client, server *verbsAgent) {
		stop := l.Host.Capture(t, ipv4.guest)
		connect(t, client, server, usualOffer, usualOffer)
		moveEachWay(t, client, server, capturedSize)
		client.Disconnect()
		server.End()

		report := decode(t, stop(), capturedFPDUs)
		checkSent(t, report, server, 1, fields{"rev": 2, "crc_flag": 1, "marker_flag": 0, "rej_flag": 0})
		checkMoves(t, report, client, server)
		for _, frame := range report.Frames {
			if frame.Fields["opcode"] > rdmapSend || frame.Fields["rsv"] != 0 {
				t.Errorf("%v sent more than standard iWARP: %v", frame.Sender, frame.Fields)
			}
		}
	})
}

// weftPair returns two connected agents in two namespaces, and what stops the capture between them.
func weftPair(t *testing.T, f family) (client, server *verbsAgent, stop func() string) {
	t.Helper()
	a, b := weftHosts(t, f)
	client = verbsagent.StartWeft(t, a, f.host, "WEFT_SHM=off")
	server = verbsagent.StartWeft(t, b, f.guest, "WEFT_SHM=off")
	stop = a.Capture(t, f.guest)
	connect(t, client, server, usualOffer, usualOffer)
	return client, server, stop
}

func TestCaptureOfWeftWithWeft(t *testing.T) {
	for _, f := range []family{ipv4, ipv6} {
		t.Run(f.name, func(t *testing.T) {
			client, server, stop := weftPair(t, f)
			moveEachWay(t, client, server, capturedSize)
			for _, op := range []verbs.Opcode{verbs.OpFetchAdd, verbs.OpCompareSwap, verbs.OpWriteImm} {
				client.Post(request{Op: op, Len: 8, Remote: server.Region})
				if op == verbs.OpWriteImm {
					lab.Await(t, "an RNR", func() bool { return client.RNRNaks() > 0 })
					server.Receive(0, 0)
					server.Complete()
				}
				client.Complete()
			}
			server.Receive(0, 8)
			client.Post(request{Op: verbs.OpSendImm, Len: 8})
			server.Complete()
			client.Complete()
			client.Post(request{Op: verbs.OpWrite, Len: 8, Remote: badKey(server)})
			if c := client.Poll(); c.Status != verbs.StatusRemoteAccess {
				t.Errorf("a Write with a bad key ended with %+v", c)
			}
			checkEnded(t, client)
			checkEnded(t, server)

			report := decode(t, stop(), capturedFPDUs)
			checkMoves(t, report, client, server)
			word := fields{"qn": 1, "atomic.remote_stag": uint64(server.Region.RKey), "atomic.remote_tagged_offset": server.Region.Addr}
			checkSent(t, report, client, 2, message(rdmapAtomicRequest, word))
			checkSent(t, report, client, 1, fields{"atomic.opcode": 0, "atomic.add_data": verbsagent.Operand})
			checkSent(t, report, client, 1, fields{"atomic.opcode": 2, "atomic.swap_data": verbsagent.Operand})
			checkSent(t, report, server, 2, message(rdmapAtomicResponse, fields{"qn": 3}))
			if n := report.Count(client.IP, message(rdmapImmediate, fields{"qn": 0})); n < 2 {
				t.Errorf("the immediate data was sent %d times, want it sent again after the RNR", n)
			}
			checkSent(t, report, client, 1, message(rdmapWrite, fields{"stag": uint64(badKey(server).RKey)}))
			// The RNR and the remote error are among these, which tshark knows only as DDP segments.
			if n := report.Count(server.IP, message(weftNote, fields{"qn": 4})); n < 2 {
				t.Errorf("the server sent %d of Weft's own messages", n)
			}
		})
	}
}

func TestCaptureCheckFindsDamage(t *testing.T) {
	client, server, stop := weftPair(t, ipv4)
	payload := scramble(client)[:64]
	client.Post(request{Op: verbs.OpWrite, Len: len(payload), Remote: server.Region})
	client.Complete()
	file := stop()
	decode(t, file, 2)

	intact, err := os.ReadFile(file)
	at := bytes.Index(intact, payload)
	if err != nil || at < 0 {
		t.Fatalf("the capture lacks the payload: %v", err)
	}
	lowByteOfLength := at - 15 // a tagged header has 14 bytes
	for want, damage := range map[string]func(pcap []byte){
		"Bad CRC32": func(pcap []byte) { pcap[at] ^= 1 },
		"Malformed": func(pcap []byte) { pcap[lowByteOfLength] = 6 }, // too short for the header
	} {
		damaged, pcap := filepath.Join(t.TempDir(), "damaged.pcap"), bytes.Clone(intact)
		damage(pcap)
		if err := os.WriteFile(damaged, pcap, 0o600); err != nil {
			t.Fatal(err)
		}
		faults := tshark.Decode(t, damaged).Faults
		if !slices.ContainsFunc(faults, func(f string) bool { return strings.Contains(f, want) }) {
			t.Errorf("the faults are %q, want one that says %q", faults, want)
		}
	}
}
