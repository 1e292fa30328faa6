package socket

import (
	"math"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
)

// The options and ioctls of linux/rds.h.
const (
	optCancelSentTo = 1
	optGetMR        = 2
	optFreeMR       = 3
	optRecvErr      = 5
	optCongMonitor  = 6
	optGetMRForDest = 7
	optTransport    = 8
	optLatency      = 10
	optInfoFirst    = 10000
	optInfoLast     = 10017
)

// The values of SO_RDS_TRANSPORT. Weft is all of them.
const (
	transportNone = -1
	transportIB   = 0
	transportGap  = 1
	transportTCP  = 2
	transportLoop = 3
)

const (
	sizeofInt     = 4
	sizeofTimeval = 16
)

var (
	errNoLatency = provider.Errorf(unix.EOPNOTSUPP, "SO_RDS_MSG_RXPATH_LATENCY is not supported")
	errNoInfo    = provider.Errorf(unix.EOPNOTSUPP, "the RDS_INFO options are not supported; use `weft rds-info`")
)

// options are set under the socket's lock. The zero value is the default but for the buffers.
type options struct {
	sendTimeout, receiveTimeout atomic.Int64 // nanoseconds
	sendBuffer, receiveBuffer   atomic.Int32 // as getsockopt gives them, which is twice the limit
	transportPlusOne            atomic.Int32
	timestamp                   atomic.Uint32 // the type of its control message, or 0
	monitor, recvErr            atomic.Bool
	peer                        flatAddr
}

func (o *options) transport() int32 { return o.transportPlusOne.Load() - 1 }

func (o *options) sendLimit() int { return int(o.sendBuffer.Load() / 2) }

// transportAt returns the transport that the socket has, or would get, at ip.
func (o *options) transportAt(ip netip.Addr) int32 {
	switch chosen := o.transport(); {
	case chosen != transportNone:
		return chosen
	case ip.IsLoopback():
		return transportLoop
	}
	return transportTCP
}

func (o *options) settleTransport(ip netip.Addr) { o.transportPlusOne.Store(o.transportAt(ip) + 1) }

func (o *options) buffers(ip netip.Addr) (send, receive int) {
	send, receive = o.sendLimit(), int(o.receiveBuffer.Load()/2)
	if o.transportAt(ip) == transportLoop {
		return max(send, loopSendBuffer), max(receive, loopReceiveBuffer)
	}
	return send, receive
}

func (o *options) setDefaults() error {
	if o.sendBuffer.Load() != 0 {
		return nil
	}
	if err := sizeBuffer(&o.receiveBuffer, unix.SO_RCVBUF, 0, nil); err != nil {
		return err
	}
	return sizeBuffer(&o.sendBuffer, unix.SO_SNDBUF, 0, nil)
}

// sizeBuffer has the kernel apply its defaults, limits and permissions, on a socket of no other use.
func sizeBuffer(size *atomic.Int32, get, set int, value []byte) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	if set != 0 {
		if err := unix.SetsockoptString(fd, unix.SOL_SOCKET, set, string(value[:min(len(value), sizeofInt)])); err != nil {
			return err
		}
	}
	granted, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, get)
	if err == nil {
		size.Store(int32(granted))
	}
	return err
}

// SetOption is setsockopt. Of level SOL_SOCKET it has only those that RDS acts on.
func (s *Socket) SetOption(level, name int, value []byte) error {
	switch {
	case level == unix.SOL_RDS && name == optGetMR:
		return s.getMR(value, 0)
	case level == unix.SOL_RDS && name == optGetMRForDest:
		return s.getMR(value, maxName)
	case level == unix.SOL_RDS && name == optFreeMR:
		return s.freeMR(value)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch level {
	case unix.SOL_SOCKET:
		return s.setSocketOption(name, value)
	case unix.SOL_RDS:
		return s.setRDSOption(name, value)
	}
	return unix.ENOPROTOOPT
}

func (s *Socket) setSocketOption(name int, value []byte) (err error) {
	o := &s.shared.options
	switch name {
	case unix.SO_SNDBUF, unix.SO_SNDBUFFORCE:
		err = sizeBuffer(&o.sendBuffer, unix.SO_SNDBUF, name, value)
	case unix.SO_RCVBUF, unix.SO_RCVBUFFORCE:
		err = sizeBuffer(&o.receiveBuffer, unix.SO_RCVBUF, name, value)
	case unix.SO_SNDTIMEO_OLD, unix.SO_SNDTIMEO_NEW:
		return setTimeout(&o.sendTimeout, value)
	case unix.SO_RCVTIMEO_OLD, unix.SO_RCVTIMEO_NEW:
		return setTimeout(&o.receiveTimeout, value)
	case unix.SO_TIMESTAMP_OLD, unix.SO_TIMESTAMP_NEW:
		return o.setTimestamp(name, value)
	default:
		return unix.ENOPROTOOPT
	}
	if b := s.bound.Load(); b != nil && err == nil {
		b.hook.SetBuffers(o.buffers(b.addr.Addr()))
	}
	return err
}

func (s *Socket) setRDSOption(name int, value []byte) error {
	o, b := &s.shared.options, s.bound.Load()
	switch name {
	case optCancelSentTo:
		return cancelSentTo(b, value)
	case optRecvErr:
		return setBool(&o.recvErr, value)
	case optCongMonitor:
		err := setBool(&o.monitor, value)
		if b != nil && !o.monitor.Load() {
			b.cleared.Store(0)
			b.steer()
		}
		return err
	case optTransport:
		return o.setTransport(value)
	case unix.SO_TIMESTAMP_OLD, unix.SO_TIMESTAMP_NEW:
		if len(value) != sizeofInt {
			return unix.EFAULT
		}
		return o.setTimestamp(name, value)
	case optLatency:
		return errNoLatency
	}
	return unix.ENOPROTOOPT
}

func cancelSentTo(b *binding, name []byte) error {
	if b == nil {
		return unix.ENOTCONN
	}
	dst, err := parseNameByLength(name)
	if err == nil {
		err = b.conn.Cancel(dst)
		b.steer()
	}
	return err
}

func setBool(option *atomic.Bool, value []byte) error {
	if len(value) < sizeofInt {
		return unix.EINVAL
	}
	option.Store(native.Uint32(value) != 0)
	return nil
}

func (o *options) setTimestamp(kind int, value []byte) error {
	if len(value) < sizeofInt {
		return unix.EINVAL
	}
	if native.Uint32(value) == 0 {
		kind = 0
	}
	o.timestamp.Store(uint32(kind))
	return nil
}

func (o *options) setTransport(value []byte) error {
	if o.transport() != transportNone {
		return unix.EOPNOTSUPP
	}
	if len(value) != sizeofInt {
		return unix.EINVAL
	}
	switch transport := int32(native.Uint32(value)); transport {
	case transportIB, transportTCP:
		o.transportPlusOne.Store(transport + 1)
		return nil
	case transportGap:
		return unix.ENOPROTOOPT
	}
	return unix.EINVAL
}

func setTimeout(option *atomic.Int64, value []byte) error {
	if len(value) < sizeofTimeval {
		return unix.EINVAL
	}
	switch seconds, micros := int64(word(value, 0)), word(value, 1); {
	case micros >= 1e6:
		return unix.EDOM
	case seconds < 0:
		option.Store(1) // it never waits
	case seconds > math.MaxInt32:
		option.Store(0)
	default:
		option.Store(seconds*int64(time.Second) + int64(micros)*int64(time.Microsecond))
	}
	return nil
}

// Option is getsockopt, for those that SetOption has and the socket's kind. It returns how much of value it filled.
func (s *Socket) Option(level, name int, value []byte) (int, error) {
	o := &s.shared.options
	switch {
	case level == unix.SOL_SOCKET:
		whole, err := o.socketOption(name)
		return copy(value, whole), err
	case level != unix.SOL_RDS:
	case name >= optInfoFirst && name <= optInfoLast:
		return 0, errNoInfo
	case name != optRecvErr && name != optTransport:
	case len(value) < sizeofInt:
		return 0, unix.EINVAL
	case name == optRecvErr:
		return copy(value, boolBytes(o.recvErr.Load())), nil
	default:
		return copy(value, intBytes(o.transport())), nil
	}
	return 0, unix.ENOPROTOOPT
}

func (o *options) socketOption(name int) ([]byte, error) {
	switch name {
	case unix.SO_TYPE:
		return intBytes(unix.SOCK_SEQPACKET), nil
	case unix.SO_DOMAIN:
		return intBytes(unix.AF_RDS), nil
	case unix.SO_SNDBUF:
		return intBytes(o.sendBuffer.Load()), nil
	case unix.SO_RCVBUF:
		return intBytes(o.receiveBuffer.Load()), nil
	case unix.SO_SNDTIMEO_OLD, unix.SO_SNDTIMEO_NEW:
		return timevalBytes(o.sendTimeout.Load()), nil
	case unix.SO_RCVTIMEO_OLD, unix.SO_RCVTIMEO_NEW:
		return timevalBytes(o.receiveTimeout.Load()), nil
	case unix.SO_TIMESTAMP_OLD, unix.SO_TIMESTAMP_NEW:
		return boolBytes(o.timestamp.Load() == uint32(name)), nil
	}
	return nil, unix.ENOPROTOOPT
}

func intBytes(n int32) []byte { return native.AppendUint32(nil, uint32(n)) }

func boolBytes(b bool) []byte {
	if b {
		return intBytes(1)
	}
	return intBytes(0)
}

func timevalBytes(nanoseconds int64) []byte {
	return native.AppendUint64(native.AppendUint64(nil, uint64(nanoseconds/1e9)), uint64(nanoseconds%1e9/1e3))
}

// SetTOS is SIOCRDSSETTOS. As with Linux's TCP transport, every type of service becomes 0.
func (s *Socket) SetTOS() error {
	if transport := s.shared.options.transport(); transport == transportNone || transport == transportLoop {
		return unix.ENOTTY
	}
	if b := s.bound.Load(); b != nil && b.sent.datagrams.Load() > 0 {
		return unix.EINVAL
	}
	return nil
}
