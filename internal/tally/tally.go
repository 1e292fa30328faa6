// Package tally keeps counters that many processes add to, each as a decimal number in a
// file of its own. That is the form of an adapter's counters in sysfs, and weft run --stats uses it too.
package tally

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// lockPatience bounds the wait for a process that was stopped while it held the lock.
const lockPatience = time.Second

// Zero is the content of a new counter's file.
const Zero = "0\n"

// Counts are values by the name of their file.
type Counts map[string]uint64

// A Dir is a directory that holds counters.
type Dir string

// A Contributor adds one process's growing totals to a Dir.
type Contributor struct {
	dir   Dir
	added Counts
}

// NewContributor returns a Contributor that has added nothing yet.
func (d Dir) NewContributor() *Contributor { return &Contributor{dir: d, added: Counts{}} }

// Publish adds what totals have gained. It touches no file if that is nothing,
// and what it fails to add is left for the next call.
func (c *Contributor) Publish(totals Counts) error {
	gains := Counts{}
	for name, total := range totals {
		if total > c.added[name] {
			gains[name] = total - c.added[name]
		}
	}
	if len(gains) == 0 {
		return nil
	}
	return c.dir.locked(func() (failure error) {
		for name, gain := range gains {
			err := c.dir.add(name, gain)
			if err == nil {
				c.added[name] += gain
			}
			failure = errors.Join(failure, err)
		}
		return failure
	})
}

// Read returns the named counters.
func (d Dir) Read(names []string) (Counts, error) {
	counts := Counts{}
	for _, name := range names {
		file, value, err := d.open(name, os.O_RDONLY)
		if err != nil {
			return nil, err
		}
		file.Close()
		counts[name] = value
	}
	return counts, nil
}

// add writes in place, for readers that keep the file open. The text never gets shorter.
func (d Dir) add(name string, gain uint64) error {
	file, value, err := d.open(name, os.O_RDWR)
	if err != nil {
		return err
	}
	defer file.Close()
	gain = min(gain, ^value) // stop at the maximum, as an adapter's counters do
	_, err = file.WriteAt(fmt.Appendln(nil, value+gain), 0)
	return err
}

func (d Dir) open(name string, access int) (*os.File, uint64, error) {
	file, err := hosted.Marked(os.OpenFile(filepath.Join(string(d), name), access|unix.O_NOFOLLOW, 0))
	if err != nil {
		return nil, 0, err
	}
	value, err := parse(file)
	if err != nil {
		file.Close()
		return nil, 0, fmt.Errorf("read counter %s: %w", file.Name(), err)
	}
	return file, value, nil
}

func parse(r io.Reader) (uint64, error) {
	const longerThanAnyCount = 32
	text, err := io.ReadAll(io.LimitReader(r, longerThanAnyCount))
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
}

func (d Dir) locked(update func() error) error {
	dir, err := hosted.Marked(os.Open(string(d)))
	if err != nil {
		return err
	}
	defer dir.Close()
	fd := int(dir.Fd())
	for deadline := time.Now().Add(lockPatience); ; time.Sleep(time.Millisecond) {
		if err = unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			break
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			return fmt.Errorf("lock %s: %w", d, err)
		}
	}
	// Closing would not unlock it if the program has forked meanwhile.
	return errors.Join(update(), unix.Flock(fd, unix.LOCK_UN))
}
