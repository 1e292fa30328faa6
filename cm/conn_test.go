package cm_test

import (
	"errors"
	"io"
	"testing"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

// With no RNR retry, a receive that Prepare posted too late would fail the Send.
func TestEitherEndMaySpeakFirstAfterPrepare(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for _, serverFirst := range []bool{true, false} {
			inbox := make([]byte, 5)
			listening := cm.Params{Prepare: func(c *cm.Conn) error {
				mr, err := c.Register(inbox, verbs.LocalWrite)
				if err != nil {
					return err
				}
				return c.QP.PostRecv(verbs.RecvWR{ID: 1, SGL: mr.SGL(inbox)})
			}}
			speak := func(conn *cm.Conn, err error) {
				t.EndOf(t.Keep(conn, err)).Do(verbs.SendWR{Flags: verbs.Inline, SGL: []verbs.SGE{{Buf: []byte("hello")}}})
			}
			listen := func(conn *cm.Conn, err error) { t.EndOf(t.Keep(conn, err)).Received(1) }
			speaking := cm.Params{RNRRetry: cm.None}
			if serverFirst {
				t.Together(func() { listen(s.dial(listening)) }, func() { speak(s.Accept(t.Context(), speaking)) })
			} else {
				t.Together(func() { speak(s.dial(speaking)) }, func() { listen(s.Accept(t.Context(), listening)) })
			}
			t.Want(string(inbox) == "hello", "got %q", inbox)
		}
	})
}

func TestAFailedPrepareUndoesTheConn(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		var made *cm.Conn
		_, err := s.dial(cm.Params{Cap: verbs.QPCap{SendWR: 7}, Prepare: func(c *cm.Conn) error {
			made = c
			return errors.Join(rig.ErrOf(c.Register(make([]byte, 8), 0)), io.ErrNoProgress)
		}})
		t.WantError(err, io.ErrNoProgress)
		t.Want(made.QP.Config().Cap.SendWR == 7, "the queue pair has %+v", made.QP.Config().Cap)
		t.WantError(made.PD.Close(), verbs.ErrClosed)
	})
}

func TestAnOwnQueuePairStaysTheCallersAndCanBeUsedAgain(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for _, kind := range []verbs.QPType{verbs.RC, verbs.UC} {
			a, b := s.clientHost.End(verbs.QPConfig{Type: kind}), s.serverHost.End(verbs.QPConfig{Type: kind})
			t.Together(
				func() { wantRejection(t, rig.ErrOf(s.dial(cm.Params{QP: a.QP}))) },
				func() { t.Must(s.next().Reject(nil)) },
			)
			for range 3 {
				client, server := s.connect(cm.Params{QP: a.QP}, cm.Params{QP: b.QP})
				t.Want(client.QP == a.QP && client.PD == a.PD && client.SendCQ == a.SendCQ, "the Conn has objects of its own")
				a.Reaches(b)
				b.Reaches(a)
				t.Must(client.Conn.Close())
				t.WantError(ended(t, server), cm.ErrDisconnected)
				a.MoveTo(verbs.StateReset)
				b.MoveTo(verbs.StateReset)
			}
		}
	})
}

func TestQueuePairsOfDifferentTypesDoNotConnect(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		uc := s.serverHost.End(verbs.QPConfig{Type: verbs.UC})
		t.Together(
			func() { t.WantText(rig.ErrOf(s.dial(cm.Params{})), "UC", "RC") },
			func() { t.WantText(rig.ErrOf(s.next().Accept(t.Context(), cm.Params{QP: uc.QP})), "UC", "RC") },
		)
	})
}

func TestBothEndsDisconnectInAnyOrder(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for round := range 30 {
			first, second := s.works()
			if round%2 == 1 {
				first, second = second, first
			}
			for _, e := range []*rig.End{first, second} {
				t.Must(e.Conn.Err())
				e.Recv(1, nil)
			}
			switch round % 3 {
			case 0:
				t.Together(first.Conn.Disconnect, second.Conn.Disconnect)
			case 1:
				first.Conn.Disconnect()
				second.Conn.Disconnect()
			case 2:
				first.Conn.Disconnect()
			}
			for _, e := range []*rig.End{first, second} {
				t.WantError(ended(t, e), cm.ErrDisconnected)
				e.Conn.Disconnect()
				e.Completes(e.RecvCQ, 1, verbs.StatusFlushed)
				e.Fails(verbs.SendWR{ID: 2}, verbs.StatusFlushed, "disconnect")
			}
		}
		s.serverHost.NoEvent(verbs.EventQPFatal)
		s.clientHost.NoEvent(verbs.EventQPFatal)
	})
}

func TestWhatCompletedBeforeADisconnectIsNotLost(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for round := range 40 {
			sender, receiver := s.connect(cm.Params{}, cm.Params{})
			receiver.Recv(1, nil)
			sender.Post(verbs.SendWR{ID: 2})
			if round%2 == 0 {
				sender.Sent(2)
				t.Must(sender.Conn.Close())
				receiver.Received(1)
			} else {
				receiver.Received(1)
				t.Must(receiver.Conn.Close())
				sender.Sent(2)
			}
		}
	})
}

func TestAFaultAtOneEndEndsTheConnection(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		client, server := s.works()
		client.Fails(verbs.SendWR{Op: verbs.OpWrite, SGL: client.Buffer(8).All(), RKey: 1}, verbs.StatusRemoteAccess)
		for _, e := range []*rig.End{client, server} {
			t.WantText(ended(t, e), "key")
			t.Want(!errors.Is(e.Conn.Err(), cm.ErrDisconnected), "a fault passes for a disconnection: %v", e.Conn.Err())
		}

		for _, spoil := range []func(*rig.End){
			func(e *rig.End) { e.Fails(verbs.SendWR{SGL: e.Buffer(8).Part(1, 8)}, verbs.StatusLocalProtection) },
			func(e *rig.End) { e.MoveTo(verbs.StateError) },
			func(e *rig.End) { e.MoveTo(verbs.StateReset) },
			func(e *rig.End) { t.Must(e.QP.Close()) },
		} {
			client, server := s.works()
			spoil(client)
			t.WantText(ended(t, server))
			t.Eventually("the connection ends at its own end too", func() bool { return client.Conn.Err() != nil })
		}
	})
}

func TestCloseWaitsForTheProgramsOwnObjects(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		client, server := s.connect(cm.Params{}, cm.Params{})
		owned, err := client.Conn.Register(make([]byte, 8), verbs.LocalWrite)
		t.Must(err)
		own := client.Buffer(8)
		t.Together(func() {
			// Close disconnects and then closes the CQ, and either ends the wait.
			_, err := client.SendCQ.Next(t.Context())
			t.Want(errors.Is(err, cm.ErrDisconnected) || errors.Is(err, verbs.ErrClosed), "the wait ended with %v", err)
		}, func() {
			err := client.Conn.Close()
			t.WantError(err, verbs.ErrBusy)
			wantOpError(t, err, "close")
		})
		t.WantError(ended(t, server), cm.ErrDisconnected)
		t.Must(own.Deregister())
		t.Must(client.Conn.Close())
		t.Must(client.Conn.Close())
		for _, err := range []error{
			owned.Deregister(), client.QP.PostSend(verbs.SendWR{}), client.PD.Close(), rig.ErrOf(client.Conn.Register(make([]byte, 8), 0)),
		} {
			t.WantError(err, verbs.ErrClosed)
		}
	})
}
