// Package inventory describes the RDMA devices of this host: Weft's software
// devices, and the adapters that the kernel shows in sysfs.
//
// Text is as the kernel gave it. Whoever prints it must escape it.
package inventory

import (
	"encoding/binary"
	"fmt"

	"github.com/weft-rdma/weft/verbs"
)

// A NodeType is the kernel's number for a kind of device.
type NodeType uint8

// The node types. Those above these are not InfiniBand's or iWARP's.
const (
	CA NodeType = iota + 1
	Switch
	Router
	RNIC
)

// A GUID identifies a node or a port.
type GUID uint64

func (g GUID) String() string {
	return fmt.Sprintf("%04x:%04x:%04x:%04x", uint16(g>>48), uint16(g>>32), uint16(g>>16), uint16(g))
}

// MarshalText is String, since a JSON number does not hold 64 bits.
func (g GUID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// A Device is a software device or an adapter. What its source does not tell is empty or nil.
type Device struct {
	Name       string   `json:"name"`
	Software   bool     `json:"software"`
	NodeType   NodeType `json:"node_type"`
	Model      string   `json:"model,omitempty"`
	BoardID    string   `json:"board_id,omitempty"`
	Firmware   string   `json:"firmware,omitempty"`
	Hardware   string   `json:"hardware,omitempty"`
	NodeGUID   GUID     `json:"node_guid"`
	SystemGUID GUID     `json:"system_image_guid"`
	Vendor     *Vendor  `json:"vendor,omitempty"`
	Limits     *Limits  `json:"limits,omitempty"`
	PortCount  int      `json:"port_count"` // a switch's port 0 is not counted
	Ports      []Port   `json:"ports"`
}

// A Vendor names a device's maker, and the device among that maker's.
type Vendor struct {
	ID   uint32 `json:"id"`
	Part uint32 `json:"part"`
}

// Limits are the sizes of a device, which sysfs does not show.
type Limits struct {
	MRSize          uint64 `json:"max_mr_size"`
	QP              int    `json:"max_qp"`
	WR              int    `json:"max_wr"`
	SGE             int    `json:"max_sge"`
	Inline          int    `json:"max_inline"`
	CQ              int    `json:"max_cq"`
	CQE             int    `json:"max_cqe"`
	MR              int    `json:"max_mr"`
	PD              int    `json:"max_pd"`
	Reads           int    `json:"max_reads"`
	MulticastGroups int    `json:"max_multicast_groups"`
	AH              int    `json:"max_ah"`
	SRQ             int    `json:"max_srq"`
}

// A Port has InfiniBand's numbers for its states.
type Port struct {
	Number        int             `json:"number"`
	State         verbs.PortState `json:"state"`
	PhysicalState uint8           `json:"physical_state"`
	LinkLayer     string          `json:"link_layer"`
	GUID          GUID            `json:"guid"`
	LID           uint32          `json:"lid"`
	LMC           uint8           `json:"lmc"`
	SMLID         uint32          `json:"sm_lid"`
	SMSL          uint8           `json:"sm_sl"`
	Capabilities  uint32          `json:"capability_mask"`
	Rate          Rate            `json:"rate,omitzero"`
	MTU           int             `json:"mtu,omitempty"`
	MaxMessage    int             `json:"max_message,omitempty"`
	PKeyTableLen  int             `json:"pkey_table_length"`
	GIDTableLen   int             `json:"gid_table_length"`
	GIDs          []GIDEntry      `json:"gids"`
}

// A Rate is the speed of a link.
type Rate struct {
	Gbits float64 `json:"gbit_per_second"`
	Lanes int     `json:"lanes"`
	Speed string  `json:"speed"` // of a lane, such as EDR
}

// SoftwareRate is nominal. A software port has no fixed speed, but programs insist on one,
// and UCX and Open MPI size their fragments by it.
var SoftwareRate = Rate{Gbits: 100, Lanes: 4, Speed: "EDR"}

// libibverbs' codes for a link's width and for a lane's speed.
var (
	widthCodes = map[int]uint8{1: 1, 4: 2, 8: 4, 12: 8, 2: 16}
	speedCodes = map[string]int{"SDR": 1, "DDR": 2, "QDR": 4, "FDR10": 8, "FDR": 16, "EDR": 32, "HDR": 64, "NDR": 128, "XDR": 256}
)

// WidthCode returns libibverbs' active_width, or 0 if it has none.
func (r Rate) WidthCode() uint8 { return widthCodes[r.Lanes] }

// SpeedCode returns libibverbs' active_speed, or 0 if it has none.
func (r Rate) SpeedCode() int { return speedCodes[r.Speed] }

// A GIDEntry is an entry of a port's table that is in use.
type GIDEntry struct {
	Index int       `json:"index"`
	GID   verbs.GID `json:"gid"`
	Type  string    `json:"type,omitempty"` // "IB/RoCE v1" or "RoCE v2"
}

// The physical states that a software port can have.
const (
	disabled = 3
	linkUp   = 5
)

// Software describes the devices that package verbs opens.
func Software() (devices []Device, err error) {
	for _, name := range verbs.Devices() {
		device, err := describe(name)
		if err != nil {
			return devices, err
		}
		devices = append(devices, device)
	}
	return devices, nil
}

func describe(name string) (Device, error) {
	opened, err := verbs.Open(name)
	if err != nil {
		return Device{}, err
	}
	defer opened.Close()
	a := opened.Attr()
	device := Device{
		Name: a.Name, Software: true, NodeType: CA, Model: "Weft software device", Firmware: a.Firmware, PortCount: a.Ports,
		NodeGUID: GUID(a.GUID), SystemGUID: GUID(a.GUID), Vendor: &Vendor{a.VendorID, a.PartID},
		Limits: &Limits{
			MRSize: a.MaxMRSize, QP: a.MaxQP, WR: a.MaxWR, SGE: a.MaxSGE, Inline: a.MaxInline, CQ: a.MaxCQ, CQE: a.MaxCQE,
			MR: a.MaxMR, PD: a.MaxPD, Reads: a.MaxReads, MulticastGroups: a.MaxMulticastGroups, AH: a.MaxAH, SRQ: a.MaxSRQ,
		},
	}
	for number := 1; number <= a.Ports; number++ {
		p, err := opened.Port(number)
		if err != nil {
			return Device{}, err
		}
		port := Port{
			Number: number, State: p.State, PhysicalState: linkUp, LinkLayer: p.LinkLayer, GUID: interfaceID(p.GIDs[0]), LID: uint32(p.LID),
			Rate: SoftwareRate, MTU: p.MTU, MaxMessage: p.MaxMessage, PKeyTableLen: len(p.PKeys), GIDTableLen: len(p.GIDs),
		}
		if p.State == verbs.PortDown {
			port.PhysicalState = disabled
		}
		for i, gid := range p.GIDs {
			port.GIDs = append(port.GIDs, GIDEntry{Index: i, GID: gid})
		}
		device.Ports = append(device.Ports, port)
	}
	return device, nil
}

// interfaceID returns the lower half of a GID.
func interfaceID(gid verbs.GID) GUID { return GUID(binary.BigEndian.Uint64(gid[8:])) }
