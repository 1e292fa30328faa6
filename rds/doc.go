// Package rds delivers reliable, ordered datagrams from one socket to any
// number of peers: through shared memory on one host, and over TCP between
// hosts, where it also talks to Linux's own RDS.
//
//	c, err := rds.Listen("127.0.0.1:4000")
//	...
//	_, err = c.WriteToAddrPort([]byte("hello"), peer)
//	n, from, err := c.ReadFromAddrPort(buf)
//	err = c.Close()
//
// A [Conn] is a [net.PacketConn], safe for concurrent use. A write copies its
// buffer and returns once the datagram is queued, not once it has arrived.
//
// # The promise
//
// A datagram that a write accepted is placed in the receiving socket's queue
// exactly once and in order, or its sender is told. Broken connections are
// repaired unseen. What is sent to an unreachable host or an unbound port waits
// for [Config.Timeout]; then all that is queued for that destination fails
// together, and the next write to it, [Conn.Flush] or [Conn.Close] returns a
// [DeliveryError]. So check what Close returns, and call it before exiting.
//
// # Flow control
//
// A port whose reader falls behind becomes congested. Writes to it then wait,
// without limit while the reader is alive, and no other port is affected. To
// serve many peers from one goroutine, use [Conn.TryWrite] and [Conn.WaitCleared].
//
// # RDMA
//
// A client lends memory by sending a cookie with [Conn.WriteRegion]. The server gets
// it from [Conn.ReadCookie], and reads or writes that memory with [Conn.RDMA], which
// also sends a datagram, the ACK. If the client receives that, the transfer is complete.
//
// # Nodes
//
// All the processes that bind one IP address share its node, which has one TCP
// connection to each peer. One of them hosts it, and another takes over when that one
// ends. [Config.Paths] gives it other ways to its peers, and [Config.TLS] secures them.
package rds
