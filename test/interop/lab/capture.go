//go:build interop

package lab

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
)

// Capture records what crosses the link between h, a namespace, and peer. Its
// result stops the recording and returns the path of a pcap file that is complete.
func (h *Host) Capture(t testing.TB, peer netip.Addr) (stop func() string) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "capture.pcap")
	const bufferKiB = "65536" // so that nothing is dropped while tcpdump waits for a processor
	tcpdump := Start(t, h.Command(t.Context(),
		"tcpdump", "-i", h.link, "-B", bufferKiB, "-Z", "root", "-U", "-w", file, "host", peer.String()))
	recorded := func() []byte {
		b, _ := os.ReadFile(file) // missing at first
		return b
	}
	Await(t, "tcpdump to start", func() bool { return len(recorded()) > 0 })
	return func() string {
		t.Helper()
		// A last packet, to the discard port, shows when tcpdump has caught up.
		marker := rand.Text()
		h.Run(t, "bash", "-c", fmt.Sprintf("echo %s >/dev/udp/%v/9", marker, peer))
		Await(t, "tcpdump to catch up", func() bool { return bytes.Contains(recorded(), []byte(marker)) })
		tcpdump.Kill()
		return file
	}
}
