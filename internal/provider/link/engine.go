package link

import (
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/internal/spin"
)

// A Task is work for the engine's goroutine. It must not block.
type Task interface{ Run() }

// An Engine does a device's work while no caller does. When idle it runs no timer.
type Engine struct {
	// The pollers' handlers may be called concurrently, and with no lock held.
	Readable, Writable *poller.Poller

	Log *slog.Logger

	// Running counts the goroutines that Close waits for, such as those that wind up a connection.
	Running sync.WaitGroup

	helping sync.RWMutex // keeps Help from overlapping Close
	closed  bool

	mu       sync.Mutex // taken last
	tasks    fifo.Queue[Task]
	hasTasks atomic.Bool
	wake     chan struct{}
	quit     chan struct{}
	routines sync.WaitGroup

	attendant attendant
	reviewer  reviewer
}

// NewEngine starts an engine.
func NewEngine(log *slog.Logger) (*Engine, error) {
	readable, err := poller.New(poller.Readable)
	if err != nil {
		return nil, err
	}
	writable, err := poller.New(poller.Writable)
	if err != nil {
		readable.Close()
		return nil, err
	}
	e := &Engine{
		Readable: readable, Writable: writable, Log: log,
		wake: make(chan struct{}, 1), quit: make(chan struct{}),
	}
	if err := e.reviewer.start(readable); err != nil {
		readable.Close()
		writable.Close()
		return nil, err
	}
	e.attendant.wake = make(chan struct{}, 1)
	e.routines.Go(e.routineTasks)
	e.routines.Go(e.routineAttend)
	return e, nil
}

// Close stops the engine, once every link has been told to end.
func (e *Engine) Close() {
	e.Running.Wait()
	e.helping.Lock()
	e.closed = true
	e.helping.Unlock()
	close(e.quit)
	e.routines.Wait()
	e.reviewer.stop(e.Readable)
	e.Readable.Close()
	e.Writable.Close()
}

// Later has the task run soon, on another goroutine. Any lock may be held.
func (e *Engine) Later(task Task) {
	e.mu.Lock()
	e.tasks.Push(task)
	e.hasTasks.Store(true)
	e.mu.Unlock()
	spin.Signal(e.wake)
}

func (e *Engine) routineTasks() {
	for {
		select {
		case <-e.quit:
			return
		case <-e.wake:
			for e.runTask() {
				continue
			}
		}
	}
}

func (e *Engine) runTask() bool {
	if !e.hasTasks.Load() {
		return false
	}
	var task Task
	e.mu.Lock()
	if e.tasks.Len() > 0 {
		task = e.tasks.Pop()
	}
	e.hasTasks.Store(e.tasks.Len() > 0)
	e.mu.Unlock()
	if task != nil {
		task.Run()
	}
	return task != nil
}

// Help does some of the engine's work on the calling goroutine, which holds no
// lock, and reports whether there was any. A caller that polls may have the only processor.
func (e *Engine) Help() bool {
	e.helping.RLock()
	defer e.helping.RUnlock()
	return !e.closed && (e.runTask() || e.Readable.Help())
}

// Flush waits for the tasks that are due, such as writing that was put off.
func (e *Engine) Flush() {
	e.helping.RLock()
	defer e.helping.RUnlock()
	if e.closed {
		return
	}
	done := make(doneTask)
	e.Later(done)
	<-done
}

type doneTask chan struct{}

func (t doneTask) Run() { close(t) }
