// Package stress encodes what two ends of rds-stress say to each other, in the
// formats of Oracle's rds-tools 2.0.7 and 2.3.9. It does no I/O.
//
// The active end opens a TCP control connection and sends [Options] and a
// [Greeting]; the passive end answers with a Greeting. Tasks then exchange RDS
// datagrams that start with a [Header] and may go on with the [Pattern].
// A request may carry a cookie, and its ack then follows an [RDMA] transfer.
// Oracle's tool ends a run by closing the control connection. Two Weft ends
// exchange each [Notice] on it instead, so that both know how the run ended.
package stress

import (
	"encoding/binary"
	"errors"
	"net/netip"
)

// ErrTruncated reports input that ends before the message does.
var ErrTruncated = errors.New("rds-stress message is cut short")

var be = binary.BigEndian

// A Family selects the IPv4 or the IPv6 form of a message.
type Family uint8

// The address families.
const (
	IPv4 Family = iota
	IPv6
)

// FamilyOf returns the family whose forms carry addr.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// appendAddr4 fills an IPv4 field, which the IPv6 forms keep and leave zero.
func appendAddr4(b []byte, addr netip.Addr) []byte {
	var field [4]byte
	if addr.Is4() {
		field = addr.As4()
	}
	return append(b, field[:]...)
}

func appendAddr16(b []byte, addr netip.Addr) []byte {
	field := addr.As16()
	return append(b, field[:]...)
}

// parseAddrPair decodes two adjacent addresses.
func (f Family) parseAddrPair(b []byte) (first, second netip.Addr) {
	if f == IPv4 {
		return netip.AddrFrom4([4]byte(b)), netip.AddrFrom4([4]byte(b[4:]))
	}
	return netip.AddrFrom16([16]byte(b)), netip.AddrFrom16([16]byte(b[16:]))
}
