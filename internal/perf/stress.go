package perf

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// A Stress is one end of an rds-stress run whose options are agreed and whose
// sockets are bound. Its owner must call [Stress.Run], which releases them.
type Stress struct {
	Options stress.Options

	cfg     StressConfig
	control *control
	active  bool
	tasks   []*task
}

func (s *Stress) bindTasks(local, peer netip.Addr) error {
	o := s.Options
	want := &shape{requestSize: int(o.RequestSize), ackSize: int(o.AckSize)}
	if o.Verify {
		want.pattern = stress.Pattern(max(want.requestSize, want.ackSize))
	}
	mode := requestOnceHeard
	if s.active {
		mode = requestNow
	} else if o.OneWay {
		mode = requestNever
	}
	for i := range int(o.Tasks) {
		conn, err := socketConfig(o, s.cfg).Listen(taskAddr(local, o, i).String())
		if err != nil {
			return err
		}
		t := newTask(conn, peer, o, want, mode)
		s.tasks = append(s.tasks, t)
		if hasRDMA(o) {
			if err := t.enableRDMA(o); err != nil {
				return err
			}
		}
	}
	return nil
}

// close drops whatever is still queued: the run's own acks say what arrived.
func (s *Stress) close() {
	_ = s.control.conn.Close()
	for _, t := range s.tasks {
		_ = t.conn.Shutdown(expiredContext())
	}
}

func expiredContext() context.Context {
	expired, cancel := context.WithCancel(context.Background())
	cancel()
	return expired
}

// unreportedFailure asks why a flow failed, which a task that waits for its first ack is never told.
func (s *Stress) unreportedFailure() error {
	for _, t := range s.tasks {
		if failure, found := errors.AsType[*rds.DeliveryError](t.conn.Flush(expiredContext())); found {
			return failure
		}
	}
	return nil
}

// discard closes a run whose routines have not started.
func (s *Stress) discard() {
	s.close()
	s.freeBuffers()
}

func (s *Stress) freeBuffers() {
	for _, t := range s.tasks {
		if t.rdma != nil {
			_ = rds.Free(t.rdma.memory) // fails only while a stopped peer is in the middle of a copy
		}
	}
}

// Run exchanges datagrams until the agreed time is up, ctx ends or the peer
// stops, and then waits for the outstanding acks. It calls report about once a
// second. The error is nil only if no datagram was lost, repeated, reordered or
// corrupted and the peer stayed to the end; the result holds in either case.
func (s *Stress) Run(ctx context.Context, report func(*StressSample)) (*StressResult, error) {
	sup := newSupervisor(s, report)
	sup.extendWriteDeadlines()
	routinesCtx, stopRoutines := context.WithCancel(context.WithoutCancel(ctx))
	var routines sync.WaitGroup
	for _, t := range s.tasks {
		for _, routine := range t.routines() {
			routines.Go(func() {
				err := routine(routinesCtx)
				if mayBePeersFailure(err) {
					// A peer that fails closes its sockets, and its reason is the better one to report.
					sleep(routinesCtx, 200*time.Millisecond)
				}
				offer(routinesCtx, sup.taskErrors, err)
			})
		}
	}
	routines.Go(func() {
		for {
			notice, err := s.control.readNotice()
			if !offer(routinesCtx, sup.fromPeer, controlEvent{notice, err}) || err != nil {
				return
			}
		}
	})

	err := sup.supervise(ctx)
	if err != nil && sup.phase == connecting {
		err = errors.Join(s.unreportedFailure(), err)
	}
	if err != nil {
		s.control.notify(failure(err))
	}
	stopRoutines()
	s.close()
	routines.Wait()
	s.freeBuffers()
	for _, t := range s.tasks {
		sup.result.Checked += t.checked
		if t.rdma != nil {
			sup.result.RDMA.add(t.rdma.totals)
		}
	}
	return &sup.result, err
}

func mayBePeersFailure(err error) bool {
	_, undelivered := errors.AsType[*rds.DeliveryError](err)
	_, untransferred := errors.AsType[*rds.TransferError](err)
	return undelivered || untransferred
}

// offer reports whether value was taken before ctx ended.
func offer[T any](ctx context.Context, to chan<- T, value T) bool {
	select {
	case to <- value:
		return true
	case <-ctx.Done():
		return false
	}
}
