package socket

import (
	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/rds"
)

// The control messages of linux/rds.h.
const (
	cmsgRDMAArgs          = 1
	cmsgRDMADest          = 2
	cmsgRDMAMap           = 3
	cmsgRDMAStatus        = 4
	cmsgCongUpdate        = 5
	cmsgFetchAdd          = 6
	cmsgCompareSwap       = 7
	cmsgMaskedFetchAdd    = 8
	cmsgMaskedCompareSwap = 9
)

// The flags of regions and transfers.
const (
	flagReadWrite = 0x01
	flagFence     = 0x02
	flagUseOnce   = 0x08
	flagNotifyMe  = 0x20
	flagSilent    = 0x40
)

// The sizes of their structures.
const (
	sizeofCookie     = 8
	sizeofIovec      = 16
	sizeofMapArgs    = 32
	sizeofFreeArgs   = 16
	sizeofRDMAArgs   = 56
	sizeofAtomicArgs = 72
	sizeofNotify     = 16
)

var errTwoTransfers = provider.Errorf(unix.EOPNOTSUPP, "a message may have an RDMA transfer or an atomic, not both")

// word returns the i'th field of a structure of 64-bit fields.
func word(b []byte, i int) uint64 { return native.Uint64(b[8*i:]) }

// A request is what the control messages of a send ask for: one message at most.
type request struct {
	kind int32 // 0 for none
	args []byte
}

func (r request) lendsMemory() bool { return r.kind == cmsgRDMADest || r.kind == cmsgRDMAMap }

// argsSize returns 0 for a message that cannot be sent.
func argsSize(kind int32) int {
	switch kind {
	case cmsgRDMAArgs:
		return sizeofRDMAArgs
	case cmsgRDMADest:
		return sizeofCookie
	case cmsgRDMAMap:
		return sizeofMapArgs
	case cmsgFetchAdd, cmsgCompareSwap, cmsgMaskedFetchAdd, cmsgMaskedCompareSwap:
		return sizeofAtomicArgs
	}
	return 0
}

// parseControl skips the messages of other levels. The request's args alias control.
func parseControl(control []byte) (r request, err error) {
	for len(control) >= unix.SizeofCmsghdr {
		length, level := native.Uint64(control), native.Uint32(control[8:])
		if length < unix.SizeofCmsghdr || length > uint64(len(control)) {
			return request{}, unix.EINVAL
		}
		next := request{int32(native.Uint32(control[12:])), control[unix.SizeofCmsghdr:length]}
		control = control[min(unix.CmsgSpace(len(next.args)), len(control)):]
		switch size := argsSize(next.kind); {
		case level != unix.SOL_RDS:
		case size == 0 || len(next.args) < size:
			return request{}, unix.EINVAL
		case r.kind == 0:
			r = next
		case r.lendsMemory() || next.lendsMemory() || argsSize(r.kind) == size:
			return request{}, unix.EINVAL
		default:
			return request{}, errTwoTransfers
		}
	}
	return r, nil
}

// parseTransfer decodes an rds_rdma_args or an rds_atomic_args, and reads the program's
// list of segments. recvErr is the option RDS_RECVERR.
func parseTransfer(r request, recvErr bool) (t rds.Transfer, err error) {
	var flags uint64
	if r.kind == cmsgRDMAArgs {
		t.Op, t.Offset, flags, t.Token = rds.OpRead, word(r.args, 1), word(r.args, 5), word(r.args, 6)
		if flags&flagReadWrite != 0 {
			t.Op = rds.OpWrite
		}
		t.Local, err = segments(word(r.args, 3), word(r.args, 4), word(r.args, 2))
	} else {
		t = parseOperands(r)
		t.Offset, flags, t.Token = word(r.args, 2), word(r.args, 7), word(r.args, 8)
		t.Local, err = oldValue(word(r.args, 1))
	}
	t.Cookie, t.Fence, t.Silent = rds.Cookie(word(r.args, 0)), flags&flagFence != 0, flags&flagSilent != 0
	if flags&flagNotifyMe != 0 {
		t.Notify = rds.NotifyAll
	} else if recvErr {
		t.Notify = rds.NotifyFailures
	}
	return t, err
}

func parseOperands(r request) rds.Transfer {
	first, second := word(r.args, 3), word(r.args, 4)
	switch r.kind {
	case cmsgFetchAdd:
		return rds.Transfer{Op: rds.OpFetchAdd, Add: first}
	case cmsgMaskedFetchAdd:
		return rds.Transfer{Op: rds.OpMaskedFetchAdd, Add: first, NoCarry: second}
	case cmsgCompareSwap:
		return rds.Transfer{Op: rds.OpCompareSwap, Compare: first, Swap: second}
	}
	return rds.Transfer{
		Op: rds.OpMaskedCompareSwap, Compare: first, Swap: second, CompareMask: word(r.args, 5), SwapMask: word(r.args, 6),
	}
}

func oldValue(addr uint64) ([][]byte, error) {
	if addr%8 != 0 {
		return nil, unix.EFAULT
	}
	old, err := at(addr, 8)
	return [][]byte{old}, err
}

// segments views an array of rds_iovec, which together may be as long as remoteLen.
func segments(addr, count, remoteLen uint64) ([][]byte, error) {
	switch {
	case remoteLen > rds.MaxDatagram || count > maxIovecs:
		return nil, unix.EMSGSIZE
	case count == 0:
		return nil, unix.EINVAL
	}
	list, err := at(addr, count*sizeofIovec)
	if err != nil {
		return nil, err
	}
	local := make([][]byte, count)
	for i := range local {
		size := word(list, 2*i+1)
		if size == 0 || size > remoteLen {
			return nil, unix.EINVAL
		}
		if local[i], err = at(word(list, 2*i), size); err != nil {
			return nil, err
		}
		remoteLen -= size
	}
	return local, nil
}

// A controlWriter fills a receive's room for control messages, cutting them short as Linux does.
type controlWriter struct {
	room      []byte
	used      int
	truncated bool
}

func (w *controlWriter) put(level, kind uint32, data []byte) {
	room := w.room[w.used:]
	length := unix.CmsgLen(len(data))
	if w.truncated = w.truncated || length > len(room); len(room) < unix.SizeofCmsghdr {
		return
	}
	native.PutUint64(room, uint64(min(length, len(room))))
	native.PutUint32(room[8:], level)
	native.PutUint32(room[12:], kind)
	copy(room[unix.SizeofCmsghdr:], data)
	w.used += min(unix.CmsgSpace(len(data)), len(room))
}

// putWords adds a message whose data is one or two 64-bit fields.
func (w *controlWriter) putWords(level, kind uint32, words ...uint64) {
	var data [16]byte
	for i, word := range words {
		native.PutUint64(data[8*i:], word)
	}
	w.put(level, kind, data[:8*len(words)])
}

func (w *controlWriter) putStatus(done rds.Completion) {
	var notify [sizeofNotify]byte
	native.PutUint64(notify[:], done.Token)
	native.PutUint32(notify[8:], uint32(done.Status))
	w.put(unix.SOL_RDS, cmsgRDMAStatus, notify[:])
}
