// Package relay is how the processes of one address reach the one that hosts its node:
// where they meet, the [Terms] on which they do, and the [Pipe] of messages between them.
package relay

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/shm"
)

// A Kind says what a [Message] means, and what its ID is.
type Kind uint8

// Messages either way.
const (
	Frames Kind = iota + 1 // for channel ID: part of a stream of frames
	Paths                  // a [PeerPaths]
)

// Messages from a guest.
const (
	Bind      Kind = iota + 3 // port ID is mine
	Unbind                    // port ID no longer is
	Congested                 // port ID is
	Cleared                   // port ID is
	Want                      // a channel to the address in the payload, for the next second
	Cut                       // the connection under channel ID makes no sense
)

// Messages from the host.
const (
	Up       Kind = iota + 9 // channel ID starts, on a [Link]
	Down                     // channel ID has ended, for the reason in the payload
	Obstacle                 // a [Trouble] that keeps a wanted channel from starting
	Credit                   // channel ID takes so many more bytes
	Missed                   // records for channel ID were dropped
	Silent                   // the peer on channel ID has owed an answer for so many milliseconds
	Datagram                 // from Linux, for port ID: its length, and its source
	Body                     // the next part of that datagram
	Unproven                 // that port ID is the guest's, so its frames have been dropped
	Yield                    // a standalone node is taking over, so do not
)

// A Message is what a [Pipe] carries. Its payload lies in shared memory, where its sender can still change it.
type Message struct {
	Kind    Kind
	ID      uint32
	Payload []byte
}

// Number returns the integer that starts the payload, or 0.
func (m Message) Number() int {
	if len(m.Payload) < 4 {
		return 0
	}
	return int(binary.LittleEndian.Uint32(m.Payload))
}

// Decode parses what [Pipe.SendValue] sent.
func (m Message) Decode(into any) error {
	return json.Unmarshal(append([]byte(nil), m.Payload...), into)
}

// A Link describes a connection to a peer's node.
type Link struct {
	Peer          netip.Addr
	Local, Remote netip.AddrPort
	Linux         bool
	Incarnation   uint64
	Chain         [][]byte // the peer's certificates
}

// PeerPaths are the further addresses that a Weft peer has named.
type PeerPaths struct {
	Peer  netip.Addr
	Paths []netip.Addr
}

// Trouble is why a peer cannot be reached.
type Trouble struct {
	Peer  netip.Addr
	Cause string
}

func name(addr netip.Addr) string { return "rds-node/" + addr.String() }

// Claim makes this process the host of addr's node, until the listener closes. It
// fails with EADDRINUSE if another is.
func Claim(addr netip.Addr) (*net.UnixListener, error) { return shm.Listen(name(addr)) }

// Call connects to the host of addr's node. It fails with ECONNREFUSED if there is none.
func Call(addr netip.Addr) (*net.UnixConn, error) { return shm.Dial(name(addr)) }

// A call goes: the host's terms; a Request; and then a pipe or a refusal, or
// for a standalone node an empty reply once the host has given way, or else the reason.

// A Request is what a caller wants.
type Request struct {
	TakeOver *Terms // or else it attaches
}

const (
	version     = 1
	maxGreeting = 128 << 10

	// CallTimeout is how long a host waits for a caller's request.
	CallTimeout = 5 * time.Second
)

type envelope[T any] struct {
	Version int
	Value   T
}

// Say sends one value of a call.
func Say[T any](c *net.UnixConn, value T) error {
	b, err := json.Marshal(envelope[T]{version, value})
	if err == nil {
		_, err = c.Write(b)
	}
	return err
}

// Hear receives what [Say] sent.
func Hear[T any](c *net.UnixConn) (T, error) {
	var e envelope[T]
	b := make([]byte, maxGreeting)
	n, err := c.Read(b)
	if err != nil {
		return e.Value, err
	}
	if err := json.Unmarshal(b[:n], &e); err != nil || e.Version != version {
		return e.Value, errors.Join(fmt.Errorf("the other process speaks version %d of the protocol, and this one %d", e.Version, version), err)
	}
	return e.Value, nil
}
