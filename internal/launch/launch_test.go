package launch

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestLoaderVariables(t *testing.T) {
	const ours = "/w/libweft-dropin.so:/w/libibverbs.so.1:/w/librdmacm.so.1"
	for _, c := range []struct{ why, preload, path, wantPreload, wantPath string }{
		{"an empty entry would mean the working directory", "", "", ours, "/w"},
		{"the user's stay", "libasan.so /x/t.so", "/x::/y", "libasan.so:/x/t.so:" + ours, "/w:/x::/y"},
		{"nested", "t.so:" + ours, "/x:/w", "t.so:" + ours, "/w:/x"},
		{"another build's are replaced", strings.ReplaceAll(ours, "/w/", "/old/"), "/old:/x", ours, "/w:/x"},
	} {
		env := map[string]string{"LD_PRELOAD": c.preload, "LD_LIBRARY_PATH": c.path}
		got := loaderVariables("/w", func(name string) string { return env[name] })
		if want := []Variable{{"LD_PRELOAD", c.wantPreload}, {"LD_LIBRARY_PATH", c.wantPath}}; !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", c.why, got, want)
		}
	}
}

func FuzzMCAParameters(f *testing.F) {
	f.Add("# btl = tcp\n osc=ucx # = \r\n\n=")
	f.Fuzz(func(t *testing.T, text string) {
		parameters := parseMCAParameters(text + "\n pml = ob1")
		if parameters["pml"] != "ob1" || strings.ContainsAny(strings.Join(slices.Collect(maps.Keys(parameters)), ""), "#=\n") {
			t.Errorf("%q sets %q", text, parameters)
		}
	})
}

func TestStateDirMustBePrivate(t *testing.T) {
	name := fmt.Sprint("weft-", os.Geteuid())
	for want, prepare := range map[string]func(path string) error{
		"is not a directory": func(path string) error { return os.Symlink(t.TempDir(), path) },
		"can be written by other users": func(path string) error {
			must(t, os.Mkdir(path, 0o700))
			return os.Chmod(path, 0o777)
		},
	} {
		parent := t.TempDir()
		must(t, prepare(filepath.Join(parent, name)))
		if _, err := openStateDir(parent); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	info, err := os.Stat(t.TempDir())
	must(t, err)
	if err := checkPrivate(info, os.Geteuid()+1); err == nil || !strings.Contains(err.Error(), "belongs to user") {
		t.Errorf("another user's directory: %v", err)
	}
}

func TestPruneRemovesOnlyWhatIsOldAndOurs(t *testing.T) {
	dir := t.TempDir()
	ages := map[string]time.Duration{"sys-old": 2 * keepUnused, "stats-old": 2 * keepUnused, "sys-new": keepUnused / 2, "notes": 2 * keepUnused}
	for name, age := range ages {
		must(t, os.MkdirAll(filepath.Join(dir, name, "inner"), 0o700))
		must(t, os.Chtimes(filepath.Join(dir, name), time.Time{}, time.Now().Add(-age)))
	}
	stateDir(dir).prune()
	left, err := filepath.Glob(dir + "/*")
	if want := []string{dir + "/notes", dir + "/sys-new"}; err != nil || !slices.Equal(left, want) {
		t.Errorf("left %q, %v; want %q", left, err, want)
	}
}

// executable returns the headers of a program.
func executable(t *testing.T, machine elf.Machine, loader string) []byte {
	const headerSize, segmentSize = 64, 56
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: 1, Phoff: headerSize, Phentsize: segmentSize}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	if loader != "" {
		header.Phnum = 1
	}
	var file bytes.Buffer
	must(t, binary.Write(&file, binary.LittleEndian, header))
	must(t, binary.Write(&file, binary.LittleEndian, elf.Prog64{Type: uint32(elf.PT_INTERP), Off: headerSize + segmentSize, Filesz: uint64(len(loader))}))
	return append(file.Bytes(), loader...)
}

func TestProgramsThatCannotTakeTheDropin(t *testing.T) {
	native := elf.EM_X86_64
	if runtime.GOARCH == "arm64" {
		native = elf.EM_AARCH64
	}
	const glibc = "/lib/ld-linux.so"
	for _, c := range []struct {
		content []byte
		want    string
	}{
		{executable(t, native, glibc), ""},
		{executable(t, native, glibc)[:20], ""},
		{[]byte("#!/bin/sh\n"), ""},
		{executable(t, native, ""), "is statically linked"},
		{executable(t, native, "/lib/ld-musl-x86_64.so.1"), "is linked with musl, not glibc"},
		{executable(t, elf.EM_RISCV, glibc), "is for another architecture (EM_RISCV, ELFCLASS64)"},
	} {
		path := filepath.Join(t.TempDir(), "program")
		must(t, os.WriteFile(path, c.content, 0o755))
		if got := whyNoDropin(path); got != c.want {
			t.Errorf("%q: got %q, want %q", c.content, got, c.want)
		}
	}
}
