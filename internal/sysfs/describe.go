package sysfs

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/weft-rdma/weft/internal/inventory"
	"github.com/weft-rdma/weft/verbs"
)

const (
	verbsName = "uverbs0"

	defaultPKey = 0xffff
)

// describe follows the kernel's Documentation/ABI/stable/sysfs-class-infiniband.
func describe(d inventory.Device) (tree, error) {
	t := tree{deviceNode: ""}
	t.add("class/infiniband_verbs/", tree{
		"abi_version":              "6",
		verbsName + "/abi_version": "1",
		verbsName + "/ibdev":       d.Name,
		verbsName + "/dev":         "1:3", // of /dev/null, which stands in for the node
	})
	dir := deviceDir(d.Name)
	t.add(dir, tree{
		"node_type":        fmt.Sprintf("%d: CA", d.NodeType),
		"node_guid":        d.NodeGUID.String(),
		"sys_image_guid":   d.SystemGUID.String(),
		"node_desc":        d.Model,
		"hca_type":         d.Model,
		"fw_ver":           d.Firmware,
		"device/numa_node": "-1",

		"device/infiniband_verbs/" + verbsName + "/": "",
	})
	for _, port := range d.Ports {
		t.add(portDir(d.Name, port.Number), describePort(port))
		netdev, err := interfaceOf(port.GIDs[0].GID)
		if err != nil {
			return nil, err
		}
		t[dir+"device/net/"+netdev+"/"] = ""
	}
	return t, nil
}

func deviceDir(name string) string { return "class/infiniband/" + name + "/" }

func portDir(device string, port int) string {
	return fmt.Sprintf("%sports/%d/", deviceDir(device), port)
}

func (t tree) add(dir string, files tree) {
	for name, content := range files {
		t[dir+name] = content
	}
}

// describePort shows the port as up: a fault that takes it down belongs to one process.
func describePort(p inventory.Port) tree {
	t := tree{
		"state":            "4: ACTIVE",
		"phys_state":       "5: LinkUp",
		"rate":             fmt.Sprintf("%g Gb/sec (%dX %s)", p.Rate.Gbits, p.Rate.Lanes, p.Rate.Speed),
		"link_layer":       p.LinkLayer,
		"lid":              fmt.Sprintf("%#x", p.LID),
		"lid_mask_count":   fmt.Sprint(p.LMC),
		"sm_lid":           fmt.Sprintf("%#x", p.SMLID),
		"sm_sl":            fmt.Sprint(p.SMSL),
		"cap_mask":         fmt.Sprintf("0x%08x", p.Capabilities),
		"pkeys/0":          fmt.Sprintf("%#x", defaultPKey),
		"gid_attrs/ndevs/": "", // only RoCE's GIDs have an interface
	}
	for index := range p.GIDTableLen {
		t[fmt.Sprint("gids/", index)] = netip.IPv6Unspecified().StringExpanded()
	}
	for _, entry := range p.GIDs {
		t[fmt.Sprint("gids/", entry.Index)] = netip.AddrFrom16(entry.GID).StringExpanded()
		t[fmt.Sprint("gid_attrs/types/", entry.Index)] = "IB/RoCE v1"
	}
	for name := range PortCounts(nil) {
		t[name] = ""
	}
	return t
}

// interfaceOf returns the network interface that has a GID's address, or else the loopback.
func interfaceOf(gid verbs.GID) (string, error) {
	if gid.Addr().IsLoopback() || gid.Addr().Is6() && gid.Addr().IsLinkLocalUnicast() {
		return "lo", nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return "", err
	}
	isOurs := func(addr net.Addr) bool {
		prefix, ok := addr.(*net.IPNet)
		return ok && prefix.IP.Equal(gid[:])
	}
	for _, candidate := range interfaces {
		// One that has just gone has no addresses.
		if addrs, _ := candidate.Addrs(); slices.ContainsFunc(addrs, isOurs) {
			return candidate.Name, nil
		}
	}
	return "lo", nil
}
