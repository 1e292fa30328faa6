// Package inspect lets a user see inside their running Weft processes.
//
// A process that uses Weft listens on an abstract socket, and answers each
// connection from its own user or root with a description of itself.
package inspect

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
)

const (
	namePrefix = shm.Prefix + "inspect/"
	patience   = 2 * time.Second // with a process that is stopped
	maxReport  = 256 << 20
)

func mayInspect(viewer, owner int) bool { return viewer == 0 || viewer == owner }

// Serve answers [Collect] with what describe fills in, until stop is called.
func Serve(describe func(*Process)) (stop func(), err error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: namePrefix + rand.Text()})
	if err != nil {
		return nil, err
	}
	go sock.Serve(l.AcceptUnix, func(c *net.UnixConn) {
		defer c.Close()
		if viewer, err := shm.Peer(c); err != nil || !mayInspect(int(viewer.Uid), os.Geteuid()) {
			return
		}
		self := Process{PID: os.Getpid(), Command: filepath.Base(os.Args[0])}
		describe(&self)
		_ = c.SetWriteDeadline(time.Now().Add(patience))
		_ = json.NewEncoder(c).Encode(self) // the viewer reports a short answer
	})
	return func() { l.Close() }, nil
}

// Collect describes the Weft processes in this network namespace that belong to
// this user, or to anyone if that is root. It returns those that answered, in
// order of process ID, even when the error names some that did not.
func Collect(ctx context.Context) ([]Process, error) {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	names := slices.DeleteFunc(strings.Fields(string(table)), func(field string) bool {
		return !strings.HasPrefix(field, namePrefix)
	})
	slices.Sort(names)
	var processes []Process
	var failures []error
	for _, name := range slices.Compact(names) {
		if ctx.Err() != nil {
			return processes, ctx.Err()
		}
		process, err := ask(name)
		if process != nil {
			processes = append(processes, *process)
		}
		failures = append(failures, err)
	}
	slices.SortStableFunc(processes, func(a, b Process) int { return a.PID - b.PID })
	return processes, errors.Join(failures...)
}

// ask returns neither a process nor an error for one that has left or is another user's.
func ask(name string) (*Process, error) {
	c, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: name})
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer c.Close()
	owner, err := shm.Peer(c)
	if err != nil || !mayInspect(os.Geteuid(), int(owner.Uid)) {
		return nil, err
	}
	_ = c.SetReadDeadline(time.Now().Add(patience))
	var process Process
	switch err := json.NewDecoder(io.LimitReader(c, maxReport)).Decode(&process); {
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("process %d did not describe itself: %w", owner.Pid, err)
	}
	return &process, nil
}
