package launch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// keepUnused is how long the tree of a network namespace that has gone, or the counters of a killed run, stay.
const keepUnused = 30 * 24 * time.Hour

// A stateDir is a directory that only this user can enter, with sysfs trees and the counters of --stats.
type stateDir string

// stateParents lists the places for a stateDir, best first.
func stateParents() []string {
	parents := []string{os.TempDir(), "/tmp", os.Getenv("XDG_RUNTIME_DIR"), "/var/tmp"}
	return slices.Compact(slices.DeleteFunc(parents, func(dir string) bool { return dir == "" }))
}

// openStateDir makes or reuses this user's directory in parent. The result is absolute, and holds no links.
func openStateDir(parent string) (stateDir, error) {
	parent, err := filepath.Abs(parent)
	if err == nil {
		parent, err = filepath.EvalSymlinks(parent)
	}
	if err != nil {
		return "", err
	}
	dir := filepath.Join(parent, fmt.Sprint("weft-", os.Geteuid()))
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return "", err
	}
	if err := checkPrivate(info, os.Geteuid()); err != nil {
		return "", fmt.Errorf("%s %w", dir, err)
	}
	return stateDir(dir), nil
}

func checkPrivate(info fs.FileInfo, user int) error {
	switch owner := int(info.Sys().(*syscall.Stat_t).Uid); {
	case !info.IsDir():
		return errors.New("is not a directory")
	case owner != user:
		return fmt.Errorf("belongs to user %d", owner)
	case info.Mode().Perm()&0o022 != 0:
		return errors.New("can be written by other users")
	}
	return nil
}

// prune removes what no run has used for long. What it cannot remove does no harm.
func (d stateDir) prune() {
	entries, _ := os.ReadDir(string(d))
	for _, entry := range entries {
		isOurs := strings.HasPrefix(entry.Name(), "sys-") || strings.HasPrefix(entry.Name(), statsPrefix)
		if info, err := entry.Info(); err == nil && isOurs && time.Since(info.ModTime()) > keepUnused {
			_ = os.RemoveAll(filepath.Join(string(d), entry.Name()))
		}
	}
}
