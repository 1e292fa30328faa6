package provider

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
)

// DeviceAttr describes a device and its limits.
type DeviceAttr struct {
	Name     string
	GUID     uint64
	Firmware string
	VendorID uint32
	PartID   uint32
	Ports    int // numbered from 1

	MaxQP, MaxCQ, MaxSRQ, MaxPD, MaxAH int
	MaxMR                              int // regions and windows together

	MaxWR     int // in one send, receive or shared receive queue
	MaxSGE    int
	MaxInline int
	MaxCQE    int
	MaxReads  int // Reads and atomics in flight on a queue pair, each way

	MaxMulticastGroups int
	MaxMRSize          uint64
}

// A PortState is a port's logical state, with InfiniBand's numbers.
type PortState uint8

// The states of a port.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
)

func (s PortState) String() string {
	return name(s, "port state", "", "down", "initializing", "armed", "active")
}

// PortAttr describes a port.
type PortAttr struct {
	State      PortState
	LinkLayer  string // "InfiniBand" or "Ethernet"
	LID        uint16
	MTU        int // in bytes; the largest UD message
	MaxMessage int // the largest RC or UC message
	GIDs       []GID
	PKeys      []uint16
}

// A GID is the global address of a port or a multicast group.
type GID [16]byte

// GIDOf returns the GID that holds an IP address.
func GIDOf(ip netip.Addr) GID { return ip.As16() }

// LastIPLID is the highest LID that [LIDOf] returns.
const LastIPLID = 0x8000

// LIDOf returns the LID of a software device that has an IP address: 1 plus its low 15 bits.
func LIDOf(ip netip.Addr) uint16 {
	bytes := ip.As16()
	return 1 + binary.BigEndian.Uint16(bytes[14:])%LastIPLID
}

// Addr returns the GID as an IP address.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// IsMulticast reports whether g names a multicast group.
func (g GID) IsMulticast() bool { return g[0] == 0xFF }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText writes the GID as an IPv6 address.
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads an IPv6 or IPv4 address.
func (g *GID) UnmarshalText(text []byte) error {
	ip, err := netip.ParseAddr(string(text))
	if err == nil {
		*g = GIDOf(ip)
	}
	return err
}

// Counters are totals over all the queue pairs that an opened device has had.
type Counters struct {
	Sends, Writes, Reads, Atomics uint64 // requests posted
	Receives                      uint64 // receives completed
	BytesPosted                   uint64 // by those requests, Reads included
	BytesReceived                 uint64 // by those receives

	MappedCopies       uint64 // one-sided requests done directly in a peer's allocator's memory
	CrossProcessCopies uint64 // those done by process_vm_writev or process_vm_readv

	RNRNaksSent, RNRNaksReceived uint64 // a Send found no receive posted
	Dropped                      uint64 // UC and UD messages that arrived and were discarded
	Errors                       uint64 // queue pairs that failed
}

// Add adds other to c.
func (c *Counters) Add(other *Counters) {
	c.Sends, c.Writes, c.Reads, c.Atomics = c.Sends+other.Sends, c.Writes+other.Writes, c.Reads+other.Reads, c.Atomics+other.Atomics
	c.Receives += other.Receives
	c.BytesPosted += other.BytesPosted
	c.BytesReceived += other.BytesReceived
	c.MappedCopies += other.MappedCopies
	c.CrossProcessCopies += other.CrossProcessCopies
	c.RNRNaksSent += other.RNRNaksSent
	c.RNRNaksReceived += other.RNRNaksReceived
	c.Dropped += other.Dropped
	c.Errors += other.Errors
}

// An EventKind says what an asynchronous event reports.
type EventKind uint8

// The kinds of event.
const (
	EventCQOverflow     EventKind = iota + 1 // the CQ is unusable from now on
	EventQPFatal                             // the queue pair failed, for a cause that no request explains
	EventQPRequestError                      // the peer made an invalid request
	EventQPAccessError                       // the peer broke the rules of a region
	EventEstablished                         // the first message reached a queue pair in RTR
	EventSQDrained                           // in SQD, nothing is in flight any more
	EventSRQLimit                            // fewer receives are left than the limit
	EventLastWQE                             // a failed queue pair will take no more from its SRQ
	EventPortError                           // the port has gone down
	EventPortActive                          // it is up again
)

func (k EventKind) String() string {
	return name(k, "event", "", "CQ overflow", "QP fatal error", "QP invalid request", "QP access error",
		"communication established", "send queue drained", "SRQ limit reached", "last WQE reached", "port error", "port active")
}

// An Event concerns the object that was made with Owner, or else a port.
type Event struct {
	Kind  EventKind
	Owner any
	Port  int
	Err   error
}

func name[T ~uint8](value T, kind string, names ...string) string {
	if int(value) < len(names) && names[value] != "" {
		return names[value]
	}
	return kind + " " + strconv.Itoa(int(value))
}

// An explained error matches its kind, and prints only its own text.
type explained struct {
	kind error
	text string
}

func (e *explained) Error() string { return e.text }
func (e *explained) Unwrap() error { return e.kind }

// Errorf returns an error with the given text, for which errors.Is(err, kind) holds.
func Errorf(kind error, format string, args ...any) error {
	return &explained{kind, fmt.Sprintf(format, args...)}
}
