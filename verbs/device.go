package verbs

import (
	"context"
	"log/slog"
	"net/netip"
	"syscall"

	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/soft"
)

// DefaultDevice is the software device that every machine has.
const DefaultDevice = soft.Name

// A Config holds an opened device's settings. The zero value gives the defaults,
// which the environment variables named here change.
type Config struct {
	// Addr lets queue pairs that are connected by hand, and UD queue pairs, reach
	// other hosts, as WEFT_ADDR does. It is an address of this host, a prefix that
	// holds one, or an interface. The device then listens there, on one TCP and one
	// UDP port from 19001 to 20022. Connections made by package cm do not need it.
	Addr string

	// DisableSharedMemory sends traffic within this host over the network too, as WEFT_SHM=off does.
	DisableSharedMemory bool

	// DisableDirectCopy keeps the processes of this host out of each other's memory,
	// as WEFT_DIRECT=off does. One-sided requests then go through shared rings.
	DisableDirectCopy bool

	// MPARevision is the revision of iWARP's handshake with which to dial, as
	// WEFT_MPA_REVISION is: 2 by default, or 1 for old adapters. Listeners take both.
	MPARevision int

	// AssumeRFC7306 allows atomics and Write with immediate toward iWARP peers that are
	// not Weft, as WEFT_RFC7306=on does. The handshake cannot tell whether they have them.
	AssumeRFC7306 bool

	// Faults are injected below the program, and concern this opened device alone. If there
	// are none, those of WEFT_FAULT are, and all the devices that the process opens share their port.
	Faults Faults

	// Logger gets connection events and the causes of failures. The default is
	// silent, unless WEFT_LOG names a level such as debug.
	Logger *slog.Logger
}

// Devices returns the names that [Open] accepts.
func Devices() []string { return []string{DefaultDevice} }

// GIDOf returns the GID that holds an IP address.
func GIDOf(ip netip.Addr) GID { return provider.GIDOf(ip) }

type handle[T any] = provider.Handle[T]

// A Device is an opened device. Each has objects, limits and events of its own.
type Device struct {
	handle[provider.Device]
	impl provider.Device
}

// Open opens the named device with the default settings. An empty name means [DefaultDevice].
func Open(name string) (*Device, error) { return Config{}.Open(name) }

// Open is [Open] with these settings.
func (cfg Config) Open(name string) (*Device, error) {
	if name != "" && name != DefaultDevice {
		return nil, provider.Errorf(syscall.ENODEV, "verbs: there is no device %q to open; there is %s", name, DefaultDevice)
	}
	device, err := soft.Open(soft.Config{
		Addr: cfg.Addr, DisableSharedMemory: cfg.DisableSharedMemory, DisableDirectCopy: cfg.DisableDirectCopy,
		MPARevision: cfg.MPARevision, AssumeRFC7306: cfg.AssumeRFC7306, Faults: inject.Spec(cfg.Faults), Logger: cfg.Logger,
	})
	if err != nil {
		return nil, err
	}
	return &Device{provider.Wrap(device), device}, nil
}

// Attr describes the device and its limits.
func (d *Device) Attr() DeviceAttr { return d.impl.Attr() }

// Port describes a port, with its tables of GIDs and P_Keys. The first is port 1.
func (d *Device) Port(port int) (PortAttr, error) { return d.impl.Port(port) }

// Counters returns the totals so far.
func (d *Device) Counters() Counters { return d.impl.Counters() }

// An Event is something that happened to an object, outside any request.
// One of QP, CQ, SRQ and Port is set.
type Event struct {
	Kind EventKind
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	Port int
	Err  error // the cause, if this is a failure
}

// NextEvent waits for an asynchronous event. One that is already there is returned
// even if ctx has ended. Closing an object discards its events.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	raw, err := d.impl.NextEvent(ctx)
	event := Event{Kind: raw.Kind, Port: raw.Port, Err: raw.Err}
	event.QP, _ = raw.Owner.(*QP)
	event.CQ, _ = raw.Owner.(*CQ)
	event.SRQ, _ = raw.Owner.(*SRQ)
	return event, err
}

// Close closes the device, and ends NextEvent. It fails with [ErrBusy] while a PD or a CQ is open.
func (d *Device) Close() error { return d.impl.Close() }
