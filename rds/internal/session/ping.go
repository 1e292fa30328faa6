package session

import (
	"fmt"
	"maps"
	"slices"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

// maxPings keeps the search for a free token short.
const maxPings = 1 << 14

// A ping waits for its answer.
type ping struct {
	port    uint16 // of the socket that asks, by which a guest gets its answer
	pong    func()
	channel *Channel // of the guest that it is sent for, if any
}

// Ping asks the peer's node for an answer, on this connection and later ones,
// until pong is called or the token is passed to ForgetPing.
func (s *Session) Ping(port uint16, pong func()) (token uint16, err error) {
	if len(s.pings) >= maxPings {
		return 0, fmt.Errorf("%d pings are already waiting", maxPings)
	}
	// Toward Linux the token is the source port, which must not look like a probe.
	for s.nextToken++; s.nextToken <= wire.ProbePort || s.pings[s.nextToken].pong != nil; {
		s.nextToken++
	}
	s.pings[s.nextToken] = ping{port: port, pong: pong}
	s.sendPing(s.nextToken)
	return s.nextToken, nil
}

// ForgetPing stops waiting for a ping that has not been answered.
func (s *Session) ForgetPing(token uint16) { delete(s.pings, token) }

func (s *Session) repeatPings() {
	for _, token := range slices.Sorted(maps.Keys(s.pings)) {
		s.sendPing(token)
	}
}

func (s *Session) sendPing(token uint16) {
	switch s.speaking {
	case Weft:
		s.sendFrame(wire.Frame{Kind: wire.Ping, SrcPort: s.pings[token].port, Seq: uint32(token)})
	case Linux:
		s.sendLinuxNotice(wire.Header{SrcPort: token, DstPort: wire.PingPort})
	}
}

func (s *Session) receivePong(token uint16) {
	if pong := s.pings[token].pong; pong != nil {
		delete(s.pings, token)
		pong()
	}
}
