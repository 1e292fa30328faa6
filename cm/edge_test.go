package cm_test

import (
	"context"
	"testing"
	"time"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
)

func TestPrepareSeesWhatIsKnownOfThePeer(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		look := func(wantData string) func(*cm.Conn) error {
			return func(c *cm.Conn) error {
				t.Want(c.RemoteAddr().IsValid() && string(c.PrivateData()) == wantData && c.Err() == nil,
					"Prepare sees %v, %q and %v", c.RemoteAddr(), c.PrivateData(), c.Err())
				return nil
			}
		}
		s.connect(cm.Params{PrivateData: []byte("hello"), Prepare: look("")}, cm.Params{Prepare: look("hello")})
	})
}

func TestWaitingOnAConnsOwnCQEndsWithTheConnection(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		client, server := s.works()
		t.Together(
			func() { t.WantError(rig.ErrOf(server.Conn.CQ.Next(t.Context())), cm.ErrDisconnected) },
			client.Conn.Disconnect,
		)
		t.WantError(rig.ErrOf(client.Conn.CQ.Next(t.Context())), cm.ErrDisconnected)
	})
}

func TestADiallerLearnsThatTheListenerGaveUp(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for limit := range 300 {
			var client, server *cm.Conn
			t.Together(func() { client, _ = s.dial(cm.Params{}) }, func() {
				request := s.next()
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(limit)*time.Microsecond)
				defer cancel()
				server, _ = request.Accept(ctx, cm.Params{})
			})
			if server != nil {
				t.Must(server.Close())
			}
			if client != nil {
				t.Eventually("the client's connection ends", func() bool { return client.Err() != nil })
				t.Must(client.Close())
			}
		}
	})
}
