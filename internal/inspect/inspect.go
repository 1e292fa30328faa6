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
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
)

const (
	namePrefix = shm.Prefix + "inspect/"
	patience   = 2 * time.Second // with a process that is stopped, unless there is a deadline
	maxReport  = 256 << 20
)

func mayInspect(viewer, owner int) bool { return viewer == 0 || viewer == owner }

var describer atomic.Pointer[func(*Process)]

// Self describes this process, as [Serve] was last told to.
func Self() Process {
	self := Process{PID: os.Getpid(), Command: filepath.Base(os.Args[0])}
	if describe := describer.Load(); describe != nil {
		(*describe)(&self)
	}
	return self
}

// Serve answers [Collect] with what describe fills in, until stop is called.
func Serve(describe func(*Process)) (stop func(), err error) {
	describer.Store(&describe)
	l, err := hosted.Marked(net.ListenUnix("unix", &net.UnixAddr{Name: namePrefix + rand.Text()}))
	if err != nil {
		return nil, err
	}
	go sock.Serve(l.AcceptUnix, func(c *net.UnixConn) {
		defer c.Close()
		if viewer, err := shm.Peer(c); err != nil || !mayInspect(int(viewer.Uid), os.Geteuid()) {
			return
		}
		self := Self()
		_ = c.SetWriteDeadline(time.Now().Add(patience))
		_ = json.NewEncoder(c).Encode(self) // the viewer reports a short answer
	})
	return func() { l.Close() }, nil
}

// An Unanswered is a process that did not describe itself.
type Unanswered struct {
	PID    int    `json:"pid"` // in the viewer's PID namespace, or 0 if it is outside that
	Reason string `json:"reason"`
}

// UnansweredError lists them in order of process ID.
type UnansweredError []Unanswered

func (e UnansweredError) Error() string {
	texts := make([]string, len(e))
	for i, u := range e {
		texts[i] = fmt.Sprintf("process %d did not describe itself: %s", u.PID, u.Reason)
	}
	return strings.Join(texts, "; ")
}

// Collect describes the Weft processes in this network namespace that belong to
// this user, or to anyone if that is root. It returns those that answered, in
// order of process ID, even when an [UnansweredError] names some that did not.
func Collect(ctx context.Context) ([]Process, error) {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	names := slices.DeleteFunc(strings.Fields(string(table)), func(field string) bool {
		return !strings.HasPrefix(field, namePrefix)
	})
	slices.Sort(names)
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	var (
		asking     sync.WaitGroup // all at once, so that a stopped process takes no other's time
		mu         sync.Mutex
		processes  []Process
		unanswered UnansweredError
	)
	for _, name := range slices.Compact(names) {
		asking.Go(func() {
			process, pid, err := ask(ctx, name)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				unanswered = append(unanswered, Unanswered{pid, err.Error()})
			} else if process != nil {
				processes = append(processes, *process)
			}
		})
	}
	asking.Wait()
	slices.SortFunc(processes, func(a, b Process) int { return a.PID - b.PID })
	if len(unanswered) == 0 {
		return processes, nil
	}
	slices.SortFunc(unanswered, func(a, b Unanswered) int { return a.PID - b.PID })
	return processes, unanswered
}

// ask returns neither a process nor an error for one that has left or is another user's.
func ask(ctx context.Context, name string) (process *Process, pid int, err error) {
	c, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: name})
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, 0, nil
	} else if err != nil {
		return nil, 0, err
	}
	defer c.Close()
	owner, err := shm.Peer(c)
	if err != nil || !mayInspect(os.Geteuid(), int(owner.Uid)) {
		return nil, 0, err
	}
	defer context.AfterFunc(ctx, func() { _ = c.SetReadDeadline(time.Now()) })()
	switch err = json.NewDecoder(io.LimitReader(c, maxReport)).Decode(&process); {
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET):
		return nil, 0, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = errors.New("no answer in time; it may be stopped")
	}
	return process, int(owner.Pid), err
}
