package inspect

import (
	"net/netip"
	"time"
)

// A Process is what one running Weft process says about itself.
type Process struct {
	PID     int    `json:"pid"` // in the process's own PID namespace
	Command string `json:"command"`
	RDS     RDS    `json:"rds"`
}

// RDS describes the RDS sockets of one process.
type RDS struct {
	Nodes       []Node            `json:"nodes"`
	Sockets     []Socket          `json:"sockets"`
	Connections []Connection      `json:"connections"`
	Counters    map[string]uint64 `json:"counters"` // totals since the process started
}

// A Node is a process's part in one IP address.
type Node struct {
	Addr   netip.Addr     `json:"addr"`
	Role   string         `json:"role"`   // "host", "attached" or "waiting"
	Guests int            `json:"guests"` // processes attached to this one
	Paths  []netip.Addr   `json:"paths"`
	Allow  []netip.Prefix `json:"allow"`
	TLS    bool           `json:"tls"`
}

// A Socket is one bound RDS port. Byte counts include a small overhead per datagram.
type Socket struct {
	Addr            netip.AddrPort `json:"addr"`
	SendBuffer      int            `json:"send_buffer"`
	ReceiveBuffer   int            `json:"receive_buffer"`
	QueuedDatagrams int            `json:"queued_datagrams"` // received and unread
	QueuedBytes     int            `json:"queued_bytes"`
	Congested       bool           `json:"congested"`
	Regions         int            `json:"regions"`
	Flows           []Flow         `json:"flows"`
}

// A Flow is a socket's traffic to one destination.
type Flow struct {
	Dst            netip.AddrPort `json:"dst"`
	Transport      string         `json:"transport"` // "shm" or "tcp"
	Open           bool           `json:"open"`      // false while the destination is being sought
	Congested      bool           `json:"congested"`
	Accepted       uint64         `json:"accepted"` // records ever written: datagrams, and the steps of RDMA
	Unsent         uint64         `json:"unsent"`
	Unacknowledged uint64         `json:"unacknowledged"` // sent, and kept for replay
	QueuedBytes    int            `json:"queued_bytes"`
}

// A Connection is a node's TCP connection to one peer address, up or not.
type Connection struct {
	Peer      netip.Addr     `json:"peer"`
	TLS       bool           `json:"tls"`
	Relayed   bool           `json:"relayed"` // the connection is the hosting process's
	Local     netip.AddrPort `json:"local"`   // TCP endpoints of the path in use; the ports are 0 while it is down
	Remote    netip.AddrPort `json:"remote"`
	State     string         `json:"state"`   // "up", "connecting" or "down"
	Dialect   string         `json:"dialect"` // "weft" or "linux"; empty before the first greeting
	Sent      uint64         `json:"sent"`    // datagrams, replays included
	Received  uint64         `json:"received"`
	Connects  uint64         `json:"connects"`
	Routes    []Route        `json:"routes"`    // every way to the peer, best first
	Silent    time.Duration  `json:"silent_ns"` // for how long the peer's host has owed an answer
	LastError string         `json:"last_error,omitempty"`
}

// A Route is the two ends of a path.
type Route struct {
	Local  netip.Addr `json:"local"`
	Remote netip.Addr `json:"remote"`
}
