package verbs_test

import (
	"errors"
	"fmt"
	"hash/crc32"
	"runtime"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

// useRegion does each one-sided request on the region of a process that is in lendRegion.
func (p *process) useRegion(s *session) {
	src, back := s.Buffer(regionSize), s.Buffer(regionSize)
	for _, size := range []int{8, 5000, regionSize} {
		time.Sleep(5 * time.Millisecond) // so that the target's device is not polling, and a direct path is taken if there is one
		s.Do(s.request(verbs.OpWrite, src.Part(0, size)))
		s.Do(s.request(verbs.OpRead, back.Part(0, size)))
		back.Expect(0, src.Bytes()[:size])
	}
	s.Do(s.request(verbs.OpFetchAdd, back.Part(8, 8)))
	back.Expect(8, src.Bytes()[:8])
	p.tell(crc32.ChecksumIEEE(src.Bytes()))
}

// lendRegion sleeps in a system call until the other process is done, and never calls the library.
func (p *process) lendRegion(s *session) {
	var want uint32
	p.hear(&want)
	p.t.Want(crc32.ChecksumIEEE(s.region.Bytes()) == want, "the region does not hold what was written")
}

func directCopies(s *session) map[rig.Copy]uint64 {
	counters := s.Device.Counters()
	return map[rig.Copy]uint64{rig.ByMapping: counters.MappedCopies, rig.ByProcessVM: counters.CrossProcessCopies}
}

func TestOneSidedRequestsNeedNothingOfTheTargetProcess(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		child := startChild(t, func(parent *process) { parent.lendRegion(parent.connect()) })
		s := child.connect()
		t.Want(s.QP.Link() == t.Target.Link, "the link is %q", s.QP.Link())
		child.useRegion(s)
		for path, count := range directCopies(s) {
			t.Want((count > 0) == (path == t.Target.Copy), "the counters are %+v", s.Device.Counters())
		}
		child.finishes()
	})
}

// denyProcessVM installs a filter such as container runtimes have, in every thread.
func denyProcessVM(errno syscall.Errno) error {
	const jumpIfEqual, answer = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the system call's number
		{Code: jumpIfEqual, K: unix.SYS_PROCESS_VM_READV, Jt: 2},
		{Code: jumpIfEqual, K: unix.SYS_PROCESS_VM_WRITEV, Jt: 1},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, failure := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if failure != 0 {
		return failure
	}
	return nil
}

func TestTransfersCompleteQuietlyWhenCrossProcessCopyingIsDenied(t *testing.T) {
	rig.OnEach(t, []rig.Target{rig.SharedMemory, rig.Allocator}, func(t *rig.T) {
		t.Run("the target is not dumpable", func(t *rig.T) {
			child := startChild(t, func(parent *process) {
				t.Must(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
				s := parent.connect()
				parent.lendRegion(s)
				parent.useRegion(s)
			})
			s := child.connect()
			child.useRegion(s)
			child.lendRegion(s)
			t.Want(directCopies(s)[rig.ByProcessVM] == 0, "the counters are %+v", s.Device.Counters())
			child.finishes()
		})
		t.Run("a filter from the start", func(t *rig.T) {
			child := startChild(t, func(parent *process) {
				t.Must(denyProcessVM(unix.ENOSYS))
				s := parent.connect()
				parent.useRegion(s)
				parent.lendRegion(s)
				t.Want(directCopies(s)[rig.ByProcessVM] == 0, "the counters are %+v", s.Device.Counters())
			})
			s := child.connect()
			child.lendRegion(s)
			child.useRegion(s)
			child.finishes()
		})
		t.Run("a filter later on", func(t *rig.T) {
			child := startChild(t, func(parent *process) {
				s := parent.connect()
				parent.useRegion(s)
				parent.meet()
				t.Must(denyProcessVM(unix.EPERM))
				parent.useRegion(s)
			})
			s := child.connect()
			child.lendRegion(s)
			child.meet()
			child.lendRegion(s)
			child.finishes()
		})
	})
}

// stream keeps four requests outstanding until one fails, and calls flowing once many have not.
func stream(t *rig.T, s *session, op verbs.Opcode, flowing func()) verbs.WC {
	wr := s.request(op, s.region.All())
	s.Post(wr, wr, wr)
	for done := 0; ; done++ {
		t.Must(t.Context().Err())
		s.Post(wr)
		if done == 5 {
			flowing()
		}
		if wc := t.Next(s.SendCQ); wc.Err != nil {
			t.Want(done >= 5, "the stream failed too soon: %v", wc.Err)
			return wc
		}
	}
}

func TestTheErrorForAKilledPeerNamesItBothQueuePairsAndTheCause(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead} {
			t.Run(op.String(), func(t *rig.T) {
				child := startChild(t, func(parent *process) {
					for s := parent.connect(); ; s.Received(0) {
						s.Recv(0, s.region.All())
					}
				})
				s := child.connect()
				wc := stream(t, s, op, func() { t.Must(child.cmd.Process.Kill()) })
				address := fmt.Sprint("process ", child.cmd.Process.Pid)
				if t.Target.Link == "iwarp" {
					address = `127\.0\.0\.1:\d+`
				}
				mentions := []string{address, rig.QPN(s.QP.Num()), rig.QPN(s.peer.Endpoint.QPN), "killed"}
				t.WantText(s.QP.Err(), mentions...)
				if s.Conn == nil {
					t.WantError(wc.Err, verbs.StatusRetryExceeded, mentions...)
					return
				}
				// The queue pair fails at once, maybe between two requests.
				t.Want(wc.Status == verbs.StatusRetryExceeded || wc.Status == verbs.StatusFlushed, "got %+v", wc)
				t.WantText(wc.Err, mentions...)
				t.Eventually("the connection ends", func() bool { return s.Conn.Err() != nil })
				t.WantText(s.Conn.Err(), mentions...)
				t.Want(!errors.Is(s.Conn.Err(), cm.ErrDisconnected), "a death passes for a disconnection: %v", s.Conn.Err())
			})
		}
	})
}

// startWriter returns once a child is streaming Writes into the session's region.
func startWriter(t *rig.T) (*process, *session) {
	child := startChild(t, func(parent *process) {
		wc := stream(t, parent.connect(), verbs.OpWrite, func() { parent.tell(true) })
		t.WantError(wc.Err, verbs.StatusRemoteAccess)
	})
	s := child.connect()
	child.hear(new(bool))
	return child, s
}

func TestDeregisterStopsAnotherProcessesWrites(t *testing.T) {
	rig.OnEach(t, byHand, func(t *rig.T) {
		for round := range 8 { // in some, this end has yet to finish its side of the handshake
			t.Run(fmt.Sprint(round), func(t *rig.T) {
				child, s := startWriter(t)
				t.Must(s.region.Deregister())
				s.region.Mark()
				child.finishes()
				s.region.WantMarks(true)
			})
		}
	})
}

func TestDeregisterOutlivesAWriterThatIsKilled(t *testing.T) {
	rig.OnEach(t, byHand, func(t *rig.T) {
		child, s := startWriter(t)
		child.kill()
		t.Must(s.region.Deregister())
	})
}

func TestDeregisterDoesNotTrustAStoppedWriter(tt *testing.T) {
	t := rig.New(tt, rig.Allocator)
	child, s := startWriter(t)
	child.stop()
	err := s.region.Deregister()
	if err == nil { // it stopped between two copies
		s.region.Mark()
	} else {
		t.WantError(err, verbs.ErrBusy, fmt.Sprint(child.cmd.Process.Pid))
	}
	t.Must(child.cmd.Process.Signal(syscall.SIGCONT))
	child.finishes()
	if err == nil {
		s.region.WantMarks(true)
	} else {
		t.Must(s.region.Deregister())
	}
}

func TestAStoppedPeerIsWaitedForBeyondTheRetries(t *testing.T) {
	const retriesLast = 17 * time.Millisecond
	impatient := func(attr *verbs.QPAttr) { attr.Timeout, attr.RetryCount = 12, 0 }
	rig.OnEach(t, eachLink, func(t *rig.T) {
		child := startChild(t, func(parent *process) {
			s := parent.connect()
			for range 10 {
				s.Recv(0, s.region.All())
			}
			parent.lendRegion(s)
		})
		s := child.connect(impatient)
		wr := s.request(verbs.OpSend, s.region.All())
		s.Do(wr)
		child.stop()
		s.Post(wr, wr, wr, wr, wr, wr, wr, wr, wr)
		time.Sleep(20 * retriesLast)
		t.Quiet(s.SendCQ)
		t.Must(child.cmd.Process.Signal(syscall.SIGCONT))
		for range 9 {
			s.Sent(0)
		}
		child.useRegion(s)
		child.finishes()
	})
}

func TestUnreliableSendsOutliveTheirPeer(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		for kind, silence := range map[verbs.QPType]func(*process){verbs.UC: (*process).kill, verbs.UD: (*process).stop} {
			t.Run(kind.String(), func(t *rig.T) {
				meet := func(p *process) (e *rig.End, peer verbs.Endpoint) {
					e = t.Host().End(verbs.QPConfig{Type: kind})
					p.tell(e.QP.Endpoint())
					p.hear(&peer)
					e.BringUp(peer)
					e.Recv(0, e.Buffer(8*kib).All())
					p.meet()
					return e, peer
				}
				child := startChild(t, func(parent *process) {
					e, _ := meet(parent)
					e.Received(0)
					parent.meet()
					parent.meet() // never returns
				})
				e, peer := meet(child)
				wr := verbs.SendWR{SGL: e.Buffer(4 * kib).All(), AH: e.AH(verbs.AHAttr{GID: peer.GID}), RemoteQPN: peer.QPN, QKey: rig.QKey}
				e.Do(wr)
				child.meet()
				silence(child)
				for range 2000 { // more than a link holds
					e.Do(wr)
				}
			})
		}
	})
}
