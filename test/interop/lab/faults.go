//go:build interop

package lab

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// SetLink takes h's link up or down.
func (h *Host) SetLink(t testing.TB, up bool) {
	t.Helper()
	state := "down"
	if up {
		state = "up"
	}
	h.Run(t, "ip", "link", "set", h.link, state)
}

// Throttle limits what h sends for the rest of the test. A sender then has data
// in flight at every moment, which is when a fault is most telling.
func (h *Host) Throttle(t testing.TB, megabitsPerSecond int) {
	t.Helper()
	burst := max(8<<10, megabitsPerSecond<<9) // about 4 ms of traffic
	h.Run(t, "tc", "qdisc", "add", "dev", h.link, "root", "tbf",
		"rate", fmt.Sprint(megabitsPerSecond, "mbit"), "burst", strconv.Itoa(burst), "limit", "16mb")
	t.Cleanup(func() { h.Run(t, "tc", "qdisc", "del", "dev", h.link, "root") })
}

// A Rule is what [Host.Filter] does to packets, in the words of nftables.
type Rule string

// The ways to fail a link that stays up.
const (
	Drop  Rule = "meta l4proto { tcp, udp } counter drop" // no sender sees an error
	Reset Rule = "tcp flags & rst == 0 counter reject with tcp reset"
)

// Filter applies a rule to what arrives on h's link until heal is called,
// which returns how many packets the rule caught.
func (h *Host) Filter(t testing.TB, rule Rule) (heal func() int64) {
	t.Helper()
	table := "table inet filter_" + h.link
	h.Run(t, "nft", fmt.Sprintf(`%s {
		chain input {
			type filter hook input priority 0
			iifname %q %s
		}
	}`, table, h.link, rule))
	return func() int64 {
		t.Helper()
		caught := sum(countedPackets, h.Run(t, "nft", "list "+table))
		h.Run(t, "nft", "delete "+table)
		return caught
	}
}

// Partition makes the hosts [Drop] what arrives on their links until heal is called.
// Heal fails the test if nothing was dropped, because the partition then tested nothing.
func Partition(t testing.TB, hosts ...*Host) (heal func()) {
	t.Helper()
	var heals []func() int64
	for _, h := range hosts {
		heals = append(heals, h.Filter(t, Drop))
	}
	return func() {
		t.Helper()
		var dropped int64
		for _, heal := range heals {
			dropped += heal()
		}
		if dropped == 0 {
			t.Fatal("the partition dropped no packet")
		}
	}
}

// Refuse answers h's next n attempts to connect to server with a RST.
// It returns a function that counts how many it has refused so far.
func (h *Host) Refuse(t testing.TB, server netip.AddrPort, n int) (refused func() int) {
	t.Helper()
	family := "ip"
	if server.Addr().Is6() {
		family = "ip6"
	}
	h.Run(t, "nft", fmt.Sprintf(`table inet refuse {
		chain output {
			type filter hook output priority 0
			%s daddr %v tcp dport %d tcp flags == syn numgen inc mod 1000000 < %d counter reject with tcp reset
		}
	}`, family, server.Addr(), server.Port(), n))
	t.Cleanup(func() { h.Run(t, "nft", "delete table inet refuse") })
	return func() int { return int(sum(countedPackets, h.Run(t, "nft", "list table inet refuse"))) }
}

// A TCPConn is one end of an established TCP connection, as ss reports it.
type TCPConn struct {
	Moved   int64 // bytes that have arrived, in both directions together
	Unacked int64 // bytes written at this end and not yet acknowledged
	Memory  int64 // bytes of buffers that the kernel holds or has set aside for it
}

// TCPConnsOfPort lists h's ends of all connections to or from a port.
func (h *Host) TCPConnsOfPort(t testing.TB, port uint16) []TCPConn {
	t.Helper()
	return h.ss(t, fmt.Sprintf("sport = :%d or dport = :%[1]d", port))
}

// TCPConns lists h's ends of the connections between the client's address and
// the server's port. h may be either of the two.
func (h *Host) TCPConns(t testing.TB, client netip.Addr, server netip.AddrPort) []TCPConn {
	t.Helper()
	return h.ss(t, between(client, server))
}

// ResetTCP aborts the connections that [Host.TCPConns] would list, and returns
// those that it hit. Their owner on h gets ECONNABORTED and the far end a RST.
func (h *Host) ResetTCP(t testing.TB, client netip.Addr, server netip.AddrPort) []TCPConn {
	t.Helper()
	// With --kill, ss prints only what it destroyed: nothing at all on a kernel
	// without CONFIG_INET_DIAG_DESTROY.
	return h.ss(t, "--kill", between(client, server))
}

func between(client netip.Addr, server netip.AddrPort) string {
	anyPort := client.String()
	if client.Is6() {
		anyPort = "[" + anyPort + "]"
	}
	return fmt.Sprintf("( src %s dst %s ) or ( src %[2]s dst %[1]s )", anyPort, server)
}

var (
	countedPackets = regexp.MustCompile(`counter packets (\d+)`)
	movedBytes     = regexp.MustCompile(`bytes_(?:acked|received):(\d+)`)
	bufferBytes    = regexp.MustCompile(`[(,][rfw](\d+)`) // within skmem:(...)
)

func (h *Host) ss(t testing.TB, args ...string) []TCPConn {
	t.Helper()
	var conns []TCPConn
	out := h.Run(t, append([]string{"ss", "-HOtnim", "state", "established"}, args...)...)
	for line := range strings.Lines(out) {
		c := TCPConn{Moved: sum(movedBytes, line), Memory: sum(bufferBytes, line)}
		var unread int64
		if _, err := fmt.Sscan(line, &unread, &c.Unacked); err != nil {
			t.Fatalf("ss printed %q: %v", line, err)
		}
		conns = append(conns, c)
	}
	return conns
}

// sum adds up the numbers that re captures in s.
func sum(re *regexp.Regexp, s string) (total int64) {
	for _, match := range re.FindAllStringSubmatch(s, -1) {
		n, _ := strconv.ParseInt(match[1], 10, 64) // re admits only digits
		total += n
	}
	return total
}
