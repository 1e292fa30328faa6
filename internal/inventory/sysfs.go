package inventory

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/weft-rdma/weft/verbs"
)

// SysfsDir is where the kernel shows its adapters.
const SysfsDir = "/sys/class/infiniband"

// maxAttribute is the most that is read of one file. The kernel's values are far shorter.
const maxAttribute = 256

// Adapters describes the devices in fsys, which is laid out like [SysfsDir] and need
// not exist. One that cannot be read is named in the error, and the rest are returned.
func Adapters(fsys fs.FS) (devices []Device, err error) {
	entries, err := fs.ReadDir(fsys, ".")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		var failure error
		if device := readDevice(folder{fsys, entry.Name(), &failure}); failure == nil {
			devices = append(devices, device)
		}
		err = errors.Join(err, failure)
	}
	if err != nil {
		err = fmt.Errorf("read %s: %w", SysfsDir, err)
	}
	return devices, err
}

func readDevice(dir folder) Device {
	device := Device{
		Name: dir.name, NodeType: NodeType(dir.number("node_type", 8)),
		Model: dir.text("hca_type"), BoardID: dir.text("board_id"), Firmware: dir.text("fw_ver"), Hardware: dir.text("hw_rev"),
		NodeGUID: dir.guid("node_guid"), SystemGUID: dir.guid("sys_image_guid"), Ports: []Port{},
	}
	// Only an adapter on PCI has these.
	vendor, vendorErr := strconv.ParseUint(dir.text("device/vendor"), 0, 32)
	part, partErr := strconv.ParseUint(dir.text("device/device"), 0, 32)
	if vendorErr == nil && partErr == nil {
		device.Vendor = &Vendor{uint32(vendor), uint32(part)}
	}
	for _, number := range dir.numbered("ports") {
		device.Ports = append(device.Ports, readPort(dir.sub("ports", strconv.Itoa(number)), number))
		device.PortCount = number
	}
	return device
}

func readPort(dir folder, number int) Port {
	gids := dir.numbered("gids")
	port := Port{
		Number: number, State: verbs.PortState(dir.number("state", 8)), PhysicalState: uint8(dir.number("phys_state", 8)),
		LinkLayer: dir.text("link_layer"), LID: uint32(dir.number("lid", 32)), LMC: uint8(dir.number("lid_mask_count", 8)),
		SMLID: uint32(dir.number("sm_lid", 32)), SMSL: uint8(dir.number("sm_sl", 8)), Capabilities: uint32(dir.number("cap_mask", 32)),
		Rate: parseRate(dir.text("rate")), PKeyTableLen: len(dir.numbered("pkeys")), GIDTableLen: len(gids), GIDs: []GIDEntry{},
	}
	for _, index := range gids {
		name := strconv.Itoa(index)
		var gid verbs.GID
		// An entry that is not in use has no interface identifier, or cannot be read.
		if gid.UnmarshalText([]byte(dir.text("gids/"+name))) != nil || interfaceID(gid) == 0 {
			continue
		}
		port.GIDs = append(port.GIDs, GIDEntry{Index: index, GID: gid, Type: dir.text("gid_attrs/types/" + name)})
		if index == 0 {
			port.GUID = interfaceID(gid)
		}
	}
	return port
}

// parseRate reads such as "100 Gb/sec (4X EDR)". A port that is down may have no rate.
func parseRate(text string) Rate {
	var r Rate
	if _, err := fmt.Sscanf(text, "%f Gb/sec (%dX", &r.Gbits, &r.Lanes); err != nil || !(r.Gbits > 0 && r.Gbits < 1e6) {
		return Rate{}
	}
	_, speed, _ := strings.Cut(strings.TrimSuffix(text, ")"), "X ")
	if r.Speed = speed; speed == "" {
		r.Speed = "SDR" // old kernels leave it out
	}
	return r
}

// A folder reads attributes, and keeps the first failure of one that every adapter has.
type folder struct {
	fsys    fs.FS
	name    string
	failure *error
}

func (f folder) sub(names ...string) folder {
	f.name = path.Join(f.name, path.Join(names...))
	return f
}

func (f folder) read(name string) (string, error) {
	file, err := f.fsys.Open(path.Join(f.name, name))
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxAttribute))
	return strings.TrimSpace(string(content)), err
}

// text returns an attribute that a driver need not have.
func (f folder) text(name string) string {
	text, _ := f.read(name)
	return text
}

func (f folder) required(name string, parse func(string) (uint64, error)) (value uint64) {
	text, err := f.read(name)
	if err == nil {
		if value, err = parse(text); err != nil {
			err = fmt.Errorf("%s holds %q, which is not a number in range", path.Join(f.name, name), text)
		}
	}
	if *f.failure == nil {
		*f.failure = err
	}
	return value
}

// number reads such as "0x1f" or "4: ACTIVE".
func (f folder) number(name string, bits int) uint64 {
	return f.required(name, func(text string) (uint64, error) {
		digits, _, _ := strings.Cut(text, ":")
		return strconv.ParseUint(digits, 0, bits)
	})
}

func (f folder) guid(name string) GUID {
	return GUID(f.required(name, func(text string) (uint64, error) {
		return strconv.ParseUint(strings.ReplaceAll(text, ":", ""), 16, 64)
	}))
}

// numbered returns the entries of a subfolder whose names are numbers, in order.
func (f folder) numbered(name string) (numbers []int) {
	entries, _ := fs.ReadDir(f.fsys, path.Join(f.name, name)) // iWARP ports have no pkeys
	for _, entry := range entries {
		if n, err := strconv.ParseUint(entry.Name(), 10, 31); err == nil {
			numbers = append(numbers, int(n))
		}
	}
	slices.Sort(numbers)
	return numbers
}
