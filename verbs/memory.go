package verbs

import (
	"unsafe"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
)

// Alloc returns size zeroed bytes that start on a page, outside Go's heap. Once
// they are registered, a peer on this host that runs as the same user maps them,
// and its Writes, Reads and atomics take one copy and no system call.
func Alloc(size int) ([]byte, error) { return region.Alloc(size) }

// Free gives back what [Alloc] returned. It fails with [ErrBusy] while any part is registered.
func Free(buf []byte) error { return region.Free(buf) }

// A PD is a protection domain: a key works only through queue pairs of its own.
type PD struct {
	impl   provider.PD
	device *Device
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	impl, err := d.impl.NewPD()
	if err != nil {
		return nil, err
	}
	return &PD{impl, d}, nil
}

// Device returns the domain's device.
func (pd *PD) Device() *Device { return pd.device }

// NewAH makes an address handle, for UD sends.
func (pd *PD) NewAH(attr AHAttr) (AH, error) { return pd.impl.NewAH(attr) }

// Close fails with [ErrBusy] while anything that was made in the domain is open.
func (pd *PD) Close() error { return pd.impl.Close() }

// An MR is a memory region: memory that requests may use.
type MR struct {
	impl       provider.MR
	buf        []byte
	addr       uint64
	lkey, rkey uint32
}

// Register makes a region of any Go or mapped memory, which must hold no Go
// pointers and stay mapped until Deregister. Nothing is locked or copied. Peers
// address it by its address in this process.
func (pd *PD) Register(buf []byte, access Access) (*MR, error) {
	return pd.RegisterAt(buf, uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))), access)
}

// RegisterAt is Register, but peers address the first byte as addr, which may be 0.
func (pd *PD) RegisterAt(buf []byte, addr uint64, access Access) (*MR, error) {
	impl, err := pd.impl.Register(buf, addr, access)
	if err != nil {
		return nil, err
	}
	return newMR(impl, buf, addr), nil
}

// Reregister replaces mr, a region of any domain of this device, with one that is as
// from RegisterAt but keeps the keys, so that peers need not be told. A request that
// uses them during the call may fail. Errors are those of RegisterAt, which leave mr
// as it was, and of [MR.Deregister].
func (pd *PD) Reregister(mr *MR, buf []byte, addr uint64, access Access) (*MR, error) {
	impl, err := mr.impl.Reregister(pd.impl, buf, addr, access)
	if err != nil {
		return nil, err
	}
	return newMR(impl, buf, addr), nil
}

func newMR(impl provider.MR, buf []byte, addr uint64) *MR {
	mr := &MR{impl: impl, buf: buf, addr: addr}
	mr.lkey, mr.rkey = impl.Keys()
	return mr
}

// Bytes returns the registered memory.
func (mr *MR) Bytes() []byte { return mr.buf }

// Addr returns the RemoteAddr by which a peer names the region's first byte.
func (mr *MR) Addr() uint64 { return mr.addr }

// LKey returns the key for local requests.
func (mr *MR) LKey() uint32 { return mr.lkey }

// RKey returns the key to give to a peer.
func (mr *MR) RKey() uint32 { return mr.rkey }

// SGE names buf, a part of the region, for a request.
func (mr *MR) SGE(buf []byte) SGE { return SGE{Buf: buf, LKey: mr.lkey} }

// SGL is a list that holds only mr.SGE(buf).
func (mr *MR) SGL(buf []byte) []SGE { return []SGE{mr.SGE(buf)} }

// Deregister revokes the keys. Once it has returned nil, neither a peer nor a
// request touches the memory. It fails with [ErrBusy] while a window is bound to
// the region, or if a peer on this host stays stopped in the middle of a copy; the
// keys are then revoked all the same, and the call can be repeated.
func (mr *MR) Deregister() error { return mr.impl.Deregister() }

// An MW is a memory window: a key to part of a region that is cheap to grant and
// revoke, in order with other requests. [QP.PostBind] binds it.
type MW struct {
	impl provider.MW
}

// NewMW makes a window that is not bound.
func (pd *PD) NewMW(t MWType) (*MW, error) {
	impl, err := pd.impl.NewMW(t)
	if err != nil {
		return nil, err
	}
	return &MW{impl}, nil
}

// RKey returns the key of the latest bind that was posted.
func (mw *MW) RKey() uint32 { return mw.impl.RKey() }

// Close revokes and frees the window.
func (mw *MW) Close() error { return mw.impl.Close() }
