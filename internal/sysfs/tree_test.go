package sysfs

import (
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"testing"

	"github.com/weft-rdma/weft/internal/inventory"
	"github.com/weft-rdma/weft/internal/tally"
)

func softwareDevice(t *testing.T) inventory.Device {
	t.Helper()
	devices, err := inventory.Software()
	if err != nil {
		t.Fatal(err)
	}
	return devices[0]
}

func generate(t *testing.T, parent string, device inventory.Device) string {
	t.Helper()
	root, err := Generate(parent, device)
	if err != nil {
		t.Error(err)
	}
	return root
}

func TestTreeReadsBackAsAnAdapter(t *testing.T) {
	device, parent := softwareDevice(t), t.TempDir()
	var group sync.WaitGroup
	for range 4 { // as the ranks of a job do
		group.Go(func() { generate(t, parent, device) })
	}
	group.Wait()
	adapters, err := inventory.Adapters(os.DirFS(filepath.Join(generate(t, parent, device), "class/infiniband")))
	if err != nil || len(adapters) != 1 {
		t.Fatalf("%v, %v", adapters, err)
	}
	shown := func(d inventory.Device) []any {
		p := d.Ports[0]
		return []any{d.Name, d.NodeType, d.NodeGUID, d.Firmware, p.State, p.PhysicalState, p.LID, p.LinkLayer, p.GIDs[0].GID, p.GIDTableLen, p.PKeyTableLen}
	}
	if got, want := shown(adapters[0]), shown(device); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestGeneratingAgainRepairsAndKeepsCounters(t *testing.T) {
	device, parent := softwareDevice(t), t.TempDir()
	root := generate(t, parent, device)
	port := PortDir(root)
	if err := port.NewContributor().Publish(PortCounts(tally.Counts{tally.BytesSent: 4096})); err != nil {
		t.Fatal(err)
	}
	lid := filepath.Join(string(port), "lid")
	if err := os.Remove(lid); err != nil {
		t.Fatal(err)
	}
	if again := generate(t, parent, device); again != root {
		t.Errorf("the tree moved from %s to %s", root, again)
	}
	if _, err := os.Stat(lid); err != nil {
		t.Error(err)
	}
	const words = "counters/port_xmit_data"
	if counts, err := port.Read([]string{words}); err != nil || counts[words] != 1024 {
		t.Errorf("got %v, %v; want 1024", counts, err)
	}
	if device.Ports[0].LID++; generate(t, parent, device) == root {
		t.Error("another address got the same tree")
	}
}
