package session

import "errors"

// A path is a way between the machines of a world.
type path int

const (
	noPath path = iota
	firstPath
	secondPath
)

// An endpoint is one machine's end of a TCP connection.
type endpoint struct {
	peer     *endpoint
	path     path
	unacked  []byte // written, and not yet at the peer's kernel
	received []byte // acknowledged to the peer, and not yet read
	arrived  int
	broken   bool // as far as this end knows
}

func (e *endpoint) reset() {
	if e != nil {
		e.broken, e.peer.broken = true, true
	}
}

func (w *world) bestPath() path {
	if w.dark == firstPath {
		return secondPath
	}
	return firstPath
}

// connect makes a connection if a machine lacks one on the best path. Each end moves to it in its own time.
func (w *world) connect() {
	a, b := w.machines[0], w.machines[1]
	if w.downSince != Never || a.host == nil || b.host == nil || a.isServed() && b.isServed() {
		return
	}
	ours, theirs := &endpoint{path: w.bestPath()}, &endpoint{path: w.bestPath()}
	ours.peer, theirs.peer = theirs, ours
	a.calls, b.calls = append(a.calls, ours), append(b.calls, theirs)
	for _, m := range w.machines {
		if m.conn == nil {
			m.adopt()
		}
	}
}

func (m *machine) isServed() bool {
	newest := m.conn
	if len(m.calls) > 0 {
		newest = m.calls[len(m.calls)-1]
	}
	return newest != nil && newest.path == m.world.bestPath()
}

// adopt moves toward the next connection: the current one is cut, and read to its end first.
func (m *machine) adopt() {
	if len(m.calls) == 0 {
		return
	}
	if m.conn != nil {
		m.conn.broken = true
		return
	}
	if m.conn, m.calls = m.calls[0], m.calls[1:]; m.conn.path == secondPath {
		m.world.seen[failedOver]++
	}
	m.host.session.Connected(m.world.now, m.world.dialect(), m.world.dialect())
}

// send writes at most n bytes of the host's output.
func (m *machine) send(n int) {
	if e := m.conn; e != nil && !e.broken {
		e.unacked = m.host.output(e.unacked, n)
	}
}

// carry moves at most n bytes to the peer's kernel. The acknowledgement may lag.
func (m *machine) carry(n int) {
	e, w := m.conn, m.world
	if e == nil || e.broken || w.downSince != Never || e.path == w.dark {
		return
	}
	if e.broken = e.peer.broken; e.broken {
		return
	}
	n = min(n, len(e.unacked))
	e.peer.received, e.unacked = append(e.peer.received, e.unacked[:n]...), e.unacked[n:]
	e.peer.arrived += n
	if !w.oneIn(4) || n == 0 {
		m.host.session.Acknowledged(len(e.unacked))
	}
}

func (m *machine) receive(n int, waiting *socket) {
	switch e, theirs := m.conn, m.other().conn; {
	case e == nil:
	case len(e.received) == 0 && e.broken:
		m.disconnect()
	default:
		if len(e.received) > 0 && theirs != nil && theirs.path != e.path {
			m.world.seen[readRemains]++
		}
		e.received = m.host.input(e.received, n, waiting)
	}
}

func (m *machine) disconnect() {
	m.conn = nil
	for _, g := range m.guests {
		if g.channel != nil {
			g.tellGuest(message{kind: down})
			g.channel = nil
		}
	}
	m.host.session.Disconnected(m.world.now, errors.New("reset"))
}
