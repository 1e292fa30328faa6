package stress

import "net/netip"

// Options are the settings that the active end dictates. Fields of the wire
// format that only tune the peer's printing or priority are written with Oracle's
// defaults and not decoded.
type Options struct {
	Depth                     uint32
	RequestSize, AckSize      uint32
	Passive, Active           netip.Addr
	Port                      uint16 // of the control connection; task i binds Port+1+i
	Tasks                     uint16
	Seconds                   uint32 // 0 runs without end
	SummaryOnly, Verify       bool
	CongestionMonitor, OneWay bool
	RDMA                      RDMAOptions

	// These two are absent from the short form, which Append uses for IPv4.
	TOS   uint8
	Async bool
}

// The short form is the body alone. The long forms put a version before it, and
// TOS and Async after it; the IPv6 form adds two addresses, a scope and a flag.
const (
	versionLen = 16
	shortLen   = 59
	longLen4   = versionLen + shortLen + 2
	longLen6   = longLen4 + 16 + 16 + 4 + 1

	// Oracle's tool recognises a long form only by its own version, which is this in 2.3.9.
	version = "2.3.0"
)

// Offsets of the body's one-byte switches.
const (
	switchesOffset          = 32
	summaryOnlyOffset       = 32
	verifyOffset            = 35
	congestionMonitorOffset = 38
	useOnceOffset           = 39
	getMROffset             = 40
	fenceOffset             = 41
	cacheMRsOffset          = 42
	keyOMeterOffset         = 43
	oneWayOffset            = 45
	modeOffset              = 46
	switchesEnd             = 47
)

// OptionsLen returns the length of the options that start with the given byte.
func OptionsLen(first byte, f Family) int {
	switch {
	case f == IPv6:
		return longLen6
	case '0' <= first && first <= '9': // a version: as a depth it would be over 800 million
		return longLen4
	}
	return shortLen
}

// ParseOptions decodes the options that start b, in any form. It does not judge their values.
func ParseOptions(b []byte, f Family) (Options, error) {
	if len(b) == 0 || len(b) < OptionsLen(b[0], f) {
		return Options{}, ErrTruncated
	}
	long := OptionsLen(b[0], f) > shortLen
	if long {
		b = b[versionLen:]
	}
	o := Options{
		Depth:             be.Uint32(b),
		RequestSize:       be.Uint32(b[4:]),
		AckSize:           be.Uint32(b[8:]),
		Port:              be.Uint16(b[24:]),
		Tasks:             be.Uint16(b[26:]),
		Seconds:           be.Uint32(b[28:]),
		SummaryOnly:       b[summaryOnlyOffset] != 0,
		Verify:            b[verifyOffset] != 0,
		CongestionMonitor: b[congestionMonitorOffset] != 0,
		OneWay:            b[oneWayOffset] != 0,
		RDMA: RDMAOptions{
			Size:      be.Uint32(b[12:]),
			Segments:  be.Uint32(b[switchesEnd:]),
			Alignment: be.Uint32(b[switchesEnd+4:]),
			Mode:      Mode(b[modeOffset]),
			UseOnce:   b[useOnceOffset] != 0,
			GetMR:     b[getMROffset] != 0,
			Fence:     b[fenceOffset] != 0,
			CacheMRs:  b[cacheMRsOffset] != 0,
			KeyOMeter: b[keyOMeterOffset] != 0,
		},
	}
	if long {
		o.TOS, o.Async = b[shortLen], b[shortLen+1] != 0
	}
	addrs := b[16:]
	if f == IPv6 {
		addrs = b[shortLen+2:]
	}
	o.Passive, o.Active = f.parseAddrPair(addrs)
	return o, nil
}

// Append adds the options to b: for IPv4 in the short form, which every version reads.
func (o Options) Append(b []byte) []byte {
	if FamilyOf(o.Passive) == IPv4 {
		return o.appendBody(b)
	}
	var padded [versionLen]byte
	copy(padded[:], version)
	b = o.appendBody(append(b, padded[:]...))
	b = append(b, o.TOS, boolByte(o.Async))
	b = appendAddr16(appendAddr16(b, o.Passive), o.Active)
	return append(b, 0, 0, 0, 0, 0) // the passive end replaces the scope and the flag with its own
}

func (o Options) appendBody(b []byte) []byte {
	for _, field := range [...]uint32{o.Depth, o.RequestSize, o.AckSize, o.RDMA.Size} {
		b = be.AppendUint32(b, field)
	}
	b = appendAddr4(appendAddr4(b, o.Passive), o.Active)
	b = be.AppendUint32(be.AppendUint16(be.AppendUint16(b, o.Port), o.Tasks), o.Seconds)
	switches := [switchesEnd]byte{
		summaryOnlyOffset:       boolByte(o.SummaryOnly),
		verifyOffset:            boolByte(o.Verify),
		congestionMonitorOffset: boolByte(o.CongestionMonitor),
		useOnceOffset:           boolByte(o.RDMA.UseOnce),
		getMROffset:             boolByte(o.RDMA.GetMR),
		fenceOffset:             boolByte(o.RDMA.Fence),
		cacheMRsOffset:          boolByte(o.RDMA.CacheMRs),
		keyOMeterOffset:         boolByte(o.RDMA.KeyOMeter),
		oneWayOffset:            boolByte(o.OneWay),
		modeOffset:              byte(o.RDMA.Mode),
	}
	b = append(b, switches[switchesOffset:]...)
	const connectRetries = 0
	return be.AppendUint32(be.AppendUint32(be.AppendUint32(b, o.RDMA.Segments), o.RDMA.Alignment), connectRetries)
}

func boolByte(on bool) byte {
	if on {
		return 1
	}
	return 0
}
