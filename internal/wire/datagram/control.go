package datagram

// ControlLen is the length of every [Control], and of no message. A grant is as
// long as the probe that it answers, so a forged probe gains its sender nothing.
const ControlLen = 20

const controlMagic = "WfFC"

// A Kind says what a [Control] is for.
type Kind uint8

// The kinds of version 1.
const (
	Probe Kind = 1 + iota // asks for a grant once all that came before has been read
	Grant                 // lets the sender go Window beyond the probe's Position
)

// A Control is a packet of unicast's flow control. Its numbers are sums of [Cost].
type Control struct {
	Kind     Kind
	Window   uint32 // 0 in a probe
	Position uint64 // how much had been sent to this receiver before the probe
}

// Cost is what a datagram of that length counts for. Linux charges a socket for the
// datagram's memory, which is rounded up to a power of two, and for its bookkeeping.
func Cost(length int) uint64 { return 2*uint64(length) + 1024 }

// ParseControl decodes a whole packet.
func ParseControl(b []byte) (Control, error) {
	switch {
	case len(b) != ControlLen:
		return Control{}, ErrLength
	case string(b[:4]) != controlMagic:
		return Control{}, ErrForeign
	case b[4] != version:
		return Control{}, ErrVersion
	}
	c := Control{Kind: Kind(b[5]), Window: be.Uint32(b[8:]), Position: be.Uint64(b[12:])}
	if c.Kind != Probe && c.Kind != Grant || be.Uint16(b[6:]) != 0 {
		return Control{}, ErrKind
	}
	return c, nil
}

// Append adds the packet to b, allocating only if b lacks room.
func (c Control) Append(b []byte) []byte {
	b = append(append(b, controlMagic...), version, byte(c.Kind), 0, 0)
	return be.AppendUint64(be.AppendUint32(b, c.Window), c.Position)
}
