// Package sysfs writes the files that the kernel would show for Weft's device if it were
// an adapter. The drop-in redirects /sys/class/infiniband and its kin to them.
package sysfs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/weft-rdma/weft/internal/inventory"
	"github.com/weft-rdma/weft/internal/tally"
)

// Variable names the directory that stands for /sys.
const Variable = "WEFT_SYSFS"

// deviceNode lets /dev/infiniband be listed. The drop-in answers for the node itself.
const deviceNode = "dev/infiniband/" + verbsName

// A tree is the content of files by their path. A path that ends in a slash is an empty directory.
type tree map[string]string

// Generate returns the root of the tree for a device, inside parent. Equal devices share a
// tree, and so their counters. Only what is missing is written, which repairs the work of
// programs that clean /tmp, and is safe while others read or generate the same tree.
func Generate(parent string, device inventory.Device) (root string, err error) {
	files, err := describe(device)
	if err != nil {
		return "", err
	}
	root = filepath.Join(parent, "sys-"+files.digest())
	for name, content := range files {
		if err := ensure(root, name, content); err != nil && !errors.Is(err, fs.ErrExist) {
			return "", err
		}
	}
	now := time.Now()
	return root, os.Chtimes(root, now, now) // tells whoever prunes parent that it is in use
}

func (t tree) digest() string {
	hash := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(t)) {
		fmt.Fprintf(hash, "%q%q", name, t[name])
	}
	return fmt.Sprintf("%.8x", hash.Sum(nil))
}

func ensure(root, name, content string) error {
	path := filepath.Join(root, name)
	if _, err := os.Lstat(path); err == nil {
		return nil
	}
	if strings.HasSuffix(name, "/") {
		return os.MkdirAll(path, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	switch {
	case name == deviceNode:
		return os.Symlink(os.DevNull, path)
	case strings.Contains(name, "counters/"):
		return createWhole(root, path, tally.Zero, 0o644)
	}
	return createWhole(root, path, content+"\n", 0o444)
}

// createWhole never shows a part of the file, and never replaces one.
func createWhole(scratchDir, path, content string, mode fs.FileMode) error {
	file, err := os.CreateTemp(scratchDir, ".new")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.WriteString(content)
	if err := errors.Join(err, file.Chmod(mode), file.Close()); err != nil {
		return err
	}
	return os.Link(file.Name(), path)
}
