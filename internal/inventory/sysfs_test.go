package inventory

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

// adapter returns the least that sysfs has for a device with one port.
func adapter(name string) fstest.MapFS {
	fsys := fstest.MapFS{}
	for file, text := range map[string]string{
		"node_type": "1: CA", "node_guid": "0002:c903:0000:0001", "sys_image_guid": "0002:c903:0000:0003",
		"ports/1/state": "1: DOWN", "ports/1/phys_state": "2: Polling", "ports/1/lid": "0xffff", "ports/1/lid_mask_count": "0",
		"ports/1/sm_lid": "0x0", "ports/1/sm_sl": "0", "ports/1/cap_mask": "0x2651e848",
	} {
		fsys[name+"/"+file] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	return fsys
}

func TestAHostWithNoAdaptersHasNoFolder(t *testing.T) {
	if devices, err := Adapters(os.DirFS(filepath.Join(t.TempDir(), "infiniband"))); len(devices) != 0 || err != nil {
		t.Errorf("got %v, %v", devices, err)
	}
}

func TestAnUnreadableAdapterHidesNoOther(t *testing.T) {
	for file := range adapter("bad") {
		for _, damage := range []func(fstest.MapFS){
			func(fsys fstest.MapFS) { delete(fsys, file) },
			func(fsys fstest.MapFS) { fsys[file].Data = []byte(strings.Repeat("9", 1<<20)) },
		} {
			fsys := adapter("bad")
			damage(fsys)
			for name, content := range adapter("good") {
				fsys[name] = content
			}
			devices, err := Adapters(fsys)
			if len(devices) != 1 || devices[0].Name != "good" || err == nil || !strings.Contains(err.Error(), file) || len(err.Error()) > 2*maxAttribute {
				t.Errorf("with %s damaged: %v, %.1000v", file, devices, err)
			}
		}
	}
}

func TestParseRate(t *testing.T) {
	for text, want := range map[string]Rate{
		"2.5 Gb/sec (1X SDR)": {2.5, 1, "SDR"}, "40 Gb/sec (4X FDR10)": {40, 4, "FDR10"}, "10 Gb/sec (4X)": {10, 4, "SDR"},
		"": {}, "NaN Gb/sec (4X EDR)": {}, "Inf Gb/sec (4X EDR)": {},
	} {
		if got := parseRate(text); got != want {
			t.Errorf("%q gave %v, want %v", text, got, want)
		}
	}
}

func FuzzAdapters(f *testing.F) {
	f.Add("ports/1/rate", "100 Gb/sec (4X EDR)")
	f.Add("ports/1/gids/0", "fe80:0000:0000:0000:0002:c903:0000:0002")
	f.Add("ports/1/state", "256: ACTIVE")
	f.Fuzz(func(t *testing.T, file, text string) {
		fsys := adapter("a")
		fsys["a/"+file] = &fstest.MapFile{Data: []byte(text)}
		devices, err := Adapters(fsys)
		if _, encodeErr := json.Marshal(devices); encodeErr != nil || len(devices) == 0 && err == nil {
			t.Errorf("got %v, %v, and JSON says %v", devices, err, encodeErr)
		}
	})
}
