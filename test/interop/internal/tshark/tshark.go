//go:build interop

// Package tshark reports what Wireshark's dissectors make of captured iWARP traffic.
package tshark

import (
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"testing"
)

// A Frame is an MPA start frame or an FPDU.
type Frame struct {
	Sender netip.Addr

	// Fields holds the numbers that tshark shows, by their names without the
	// protocol, such as "opcode", "rev" or "atomic.add_data".
	Fields map[string]uint64
}

// Has reports whether the frame has all these fields, with these values.
func (f Frame) Has(fields map[string]uint64) bool {
	for name, want := range fields {
		if got, ok := f.Fields[name]; !ok || got != want {
			return false
		}
	}
	return true
}

// A Report is the whole of a capture.
type Report struct {
	Frames   []Frame
	GoodCRCs int
	Faults   []string // bad CRCs, and whatever is malformed or missing
}

// Count returns how many frames from a sender have all these fields.
func (r Report) Count(sender netip.Addr, fields map[string]uint64) (n int) {
	for _, f := range r.Frames {
		if f.Sender == sender && f.Has(fields) {
			n++
		}
	}
	return n
}

// Decode runs tshark on a pcap file.
func Decode(t testing.TB, file string) Report {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "tshark", "-n", "-r", file, "-Y", "tcp",
		"-T", "pdml", "-J", "ip ipv6 tcp iwarp_mpa iwarp_ddp_rdmap _ws.malformed _ws.expert",
		// Or else the dissector that is registered for a port would get the first look.
		"-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.reassemble_out_of_order:TRUE",
		// The payloads are random bytes, which these would try to claim.
		"--disable-heuristic", "rpcrdma_iwarp", "--disable-heuristic", "smb_direct_iwarp")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	pdml, err := cmd.Output()
	if err != nil {
		t.Fatalf("tshark: %v\n%s", err, &stderr)
	}
	var d decoder
	for tokens := xml.NewDecoder(bytes.NewReader(pdml)); ; {
		token, err := tokens.Token()
		if errors.Is(err, io.EOF) {
			return d.Report
		} else if err != nil {
			t.Fatalf("tshark's output: %v", err)
		}
		if element, ok := token.(xml.StartElement); ok {
			d.add(attribute(element, "name"), attribute(element, "show"), attribute(element, "showname"))
		}
	}
}

func attribute(element xml.StartElement, name string) string {
	for _, a := range element.Attr {
		if a.Name.Local == name {
			return a.Value
		}
	}
	return ""
}

type decoder struct {
	Report
	packet string
	sender netip.Addr
}

// add takes the protocols and fields of the capture in order.
func (d *decoder) add(name, value, label string) {
	switch name {
	case "num":
		d.packet = value
	case "ip.src", "ipv6.src":
		d.sender, _ = netip.ParseAddr(value) // an invalid one matches no sender
	case "iwarp_mpa":
		d.Frames = append(d.Frames, Frame{d.sender, map[string]uint64{}})
	case "iwarp_mpa.crc_check":
		if strings.Contains(label, "Good CRC32") {
			d.GoodCRCs++
		} else {
			d.fault(label)
		}
	case "_ws.malformed", "iwarp_mpa.bad_length", "iwarp_rdma.send.fragment.error":
		d.fault(label)
	}
	if protocol, field, ok := strings.Cut(name, "."); ok && strings.HasPrefix(protocol, "iwarp_") {
		if n, err := strconv.ParseUint(value, 0, 64); err == nil {
			d.Frames[len(d.Frames)-1].Fields[field] = n
		}
	}
}

func (d *decoder) fault(label string) {
	d.Faults = append(d.Faults, fmt.Sprintf("packet %s: %s", d.packet, label))
}
