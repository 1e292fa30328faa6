package rds

import (
	"fmt"
	"net/netip"
)

// MaxPaths is how many further addresses a node may have.
const MaxPaths = 7

// HelloLen is the length of a [Hello].
const HelloLen = 24 + (2+MaxPaths)*addrLen

const addrLen = 16

// Commit is the byte by which the dialler chooses a connection, after the hellos.
const Commit = 0xC0

// A Rebuff is why a node turns a caller away.
type Rebuff uint8

// The rebuffs, after the zero value.
const (
	Welcome     Rebuff = iota
	NotAllowed         // the caller's node is outside the allowed prefixes
	UnknownPath        // the caller's node has not named the address that it calls from
	WrongNode          // the caller wants another node
	BadIdentity        // the caller's certificate is not for its node
	rebuffLimit
)

// A Hello is what Weft nodes first tell each other, the dialler first.
type Hello struct {
	Rebuff      Rebuff
	Incarnation uint64 // the same for as long as any process of the address lives
	Connection  uint64 // names this connection; in a knock, the last one that the caller had
	From, To    netip.Addr
	Paths       []netip.Addr
}

// ParseHello decodes the hello that starts b.
func ParseHello(b []byte) (Hello, error) {
	if len(b) < HelloLen {
		return Hello{}, ErrTruncated
	}
	addr := func(i int) netip.Addr { return netip.AddrFrom16([addrLen]byte(b[24+i*addrLen:])).Unmap() }
	h := Hello{Rebuff: Rebuff(b[0]), Incarnation: be.Uint64(b[8:]), Connection: be.Uint64(b[16:]), From: addr(0), To: addr(1)}
	paths := int(b[1])
	if h.Rebuff >= rebuffLimit || paths > MaxPaths {
		return Hello{}, fmt.Errorf("a hello with status %d and %d paths", h.Rebuff, paths)
	}
	for i := range paths {
		h.Paths = append(h.Paths, addr(2+i))
	}
	return h, nil
}

// Bytes encodes the hello.
func (h Hello) Bytes() []byte {
	b := make([]byte, HelloLen)
	b[0], b[1] = byte(h.Rebuff), byte(len(h.Paths))
	be.PutUint64(b[8:], h.Incarnation)
	be.PutUint64(b[16:], h.Connection)
	for i, addr := range append([]netip.Addr{h.From, h.To}, h.Paths...) {
		*(*[addrLen]byte)(b[24+i*addrLen:]) = addr.As16()
	}
	return b
}

// GreetingLen is the length of the congestion map that starts a connection without TLS.
const GreetingLen = HeaderLen + CongestionMapLen

// PutGreeting encodes one into b, and returns its map to be filled.
func PutGreeting(b []byte) *CongestionMap {
	Header{Ack: WeftGreeting, Len: CongestionMapLen, Flags: FlagCongestionMap}.Put(b)
	clear(b[HeaderLen:GreetingLen])
	return (*CongestionMap)(b[HeaderLen:])
}

// IsWeftGreeting reports whether h starts what [PutGreeting] encodes.
func (h Header) IsWeftGreeting() bool { return h.IsCongestionMap() && h.Ack == WeftGreeting }
