package verbs

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weft-rdma/weft/internal/provider"
)

// An Endpoint is what a peer must know to reach a queue pair. Pass it by any means.
type Endpoint struct {
	LID      uint16
	QPN, PSN uint32
	GID      GID
}

// String writes the endpoint as LID:QPN:PSN:GID, the first three in hexadecimal.
func (e Endpoint) String() string {
	return fmt.Sprintf("%04x:%06x:%06x:%v", e.LID, e.QPN, e.PSN, e.GID)
}

// MarshalText is String.
func (e Endpoint) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText reads what String wrote.
func (e *Endpoint) UnmarshalText(text []byte) error {
	if fields := strings.SplitN(strings.TrimSpace(string(text)), ":", 4); len(fields) == 4 {
		lid, lidErr := strconv.ParseUint(fields[0], 16, 16)
		qpn, qpnErr := strconv.ParseUint(fields[1], 16, 24)
		psn, psnErr := strconv.ParseUint(fields[2], 16, 24)
		var gid GID
		if gid.UnmarshalText([]byte(fields[3])) == nil && lidErr == nil && qpnErr == nil && psnErr == nil {
			*e = Endpoint{uint16(lid), uint32(qpn), uint32(psn), gid}
			return nil
		}
	}
	return invalid("%.80q is not an endpoint, which is LID:QPN:PSN:GID", text)
}

// Endpoint returns the queue pair's own endpoint, on port 1.
func (qp *QP) Endpoint() Endpoint {
	port, _ := qp.pd.device.Port(1) // every device has it, with a GID
	return Endpoint{LID: port.LID, QPN: qp.Num(), PSN: qp.psn, GID: port.GIDs[0]}
}

// Connect takes an RC or UC queue pair from RESET or INIT to RTS, toward remote,
// which must do likewise. It does not wait for the peer. It is BringUp(qp.AttrFor(remote)).
func (qp *QP) Connect(remote Endpoint) error {
	if qp.config.Type == UD {
		return invalid("a UD queue pair has no one peer to connect to; use BringUp, and an AH for each send")
	}
	return qp.BringUp(qp.AttrFor(remote))
}

// AttrFor returns attributes that suit most uses: every remote right (a region's
// own still apply), as many Reads as the device allows, no end to RNR retries, and
// 8 s for the peer to get ready. For UD, pass no endpoint and set QKey.
func (qp *QP) AttrFor(remote Endpoint) QPAttr {
	attr := provider.DefaultAttr(qp.pd.device.Attr().MaxReads)
	attr.Dest, attr.DestQPN = AHAttr{LID: remote.LID, GID: remote.GID}, remote.QPN
	attr.SendPSN, attr.RecvPSN = qp.psn, remote.PSN
	return attr
}

// Init takes the queue pair from RESET to INIT, so that receives can be posted
// before it is connected. In INIT it does nothing.
func (qp *QP) Init() error {
	if qp.Attr().State == StateInit {
		return nil
	}
	attr := qp.AttrFor(Endpoint{})
	attr.State = StateInit
	return qp.Modify(attr, provider.Required(qp.config.Type, StateInit))
}

// BringUp takes the queue pair from RESET or INIT to RTS, with the fields of attr that its type uses.
func (qp *QP) BringUp(attr QPAttr) error {
	for attr.State = StateInit; attr.State <= StateRTS; attr.State++ {
		if err := qp.Modify(attr, provider.Required(qp.config.Type, attr.State)); err != nil {
			return err
		}
	}
	return nil
}

// ReplyAddr returns the address of the sender of a UD message, given its
// completion and the receive's buffer.
func ReplyAddr(wc WC, buf []byte) AHAttr {
	attr := AHAttr{LID: wc.SrcLID}
	if wc.Flags&WithGRH != 0 && len(buf) >= GRHLen {
		attr.GID = GID(buf[provider.GRHSource:])
	}
	return attr
}
