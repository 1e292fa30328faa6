package cm_test

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

const anyPort = "127.0.0.1:0"

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A service is a listener, and the settings of clients on another device.
type service struct {
	*cm.Listener
	t                      *rig.T
	serverHost, clientHost *rig.Host
	client                 cm.Config
	address                string // what clients dial
}

func serve(t *rig.T, space cm.PortSpace, address string) *service {
	t.Helper()
	s := &service{t: t, serverHost: t.Host(), clientHost: t.Host()}
	s.Listener = s.serverHost.Listen(space, address)
	s.client, s.address = cm.Config{Device: s.clientHost.Device, Space: space}, s.Addr().String()
	return s
}

func onEachLink(t *testing.T, test func(*rig.T)) {
	rig.OnEach(t, []rig.Target{rig.SharedMemory, rig.Network}, test)
}

// withService runs a test on each link, with a listener in the TCP port space.
func withService(t *testing.T, test func(*rig.T, *service)) {
	onEachLink(t, func(t *rig.T) { test(t, serve(t, cm.SpaceTCP, anyPort)) })
}

func (s *service) dial(params cm.Params) (*cm.Conn, error) {
	return s.client.Dial(s.t.Context(), s.address, params)
}

func (s *service) next() *cm.Request {
	s.t.Helper()
	request, err := s.Next(s.t.Context())
	s.t.Must(err)
	return request
}

func (s *service) connect(dialling, accepting cm.Params) (client, server *rig.End) {
	t := s.t
	t.Helper()
	t.Together(
		func() { client = t.EndOf(t.Keep(s.dial(dialling))) },
		func() { server = t.EndOf(t.Keep(s.Accept(t.Context(), accepting))) },
	)
	return client, server
}

// works makes a connection, and checks that it carries messages on the target's link.
func (s *service) works() (client, server *rig.End) {
	s.t.Helper()
	client, server = s.connect(cm.Params{}, cm.Params{})
	client.Reaches(server)
	server.Reaches(client)
	s.t.Want(client.QP.Link() == s.t.Target.Link && server.QP.Link() == s.t.Target.Link,
		"the links are %q and %q", client.QP.Link(), server.QP.Link())
	return client, server
}

// turnedDown dials while answer runs, and returns the private data of the rejection that must result.
func (s *service) turnedDown(answer func(*cm.Request)) []byte {
	s.t.Helper()
	var err error
	s.t.Together(func() { _, err = s.dial(cm.Params{}) }, func() { answer(s.next()) })
	return wantRejection(s.t, err)
}

func wantRejection(t *rig.T, err error) []byte {
	t.Helper()
	wantOpError(t, err, "dial")
	rejection, ok := errors.AsType[*cm.RejectError](err)
	t.Want(ok && !errors.Is(err, syscall.ECONNREFUSED), "got error %q, want a rejection and no refusal", err)
	return rejection.PrivateData
}

func wantOpError(t *rig.T, err error, op string) {
	t.Helper()
	opError, ok := errors.AsType[*net.OpError](err)
	t.Want(ok && opError.Op == op, "got error %#v, want a net.OpError for %s", err, op)
}

// ended waits for the end of a connection, and returns why it came.
func ended(t *rig.T, e *rig.End) error {
	t.Helper()
	select {
	case <-e.Conn.Done():
	case <-t.Context().Done():
		t.Want(false, "the connection did not end")
	}
	e.WantState(verbs.StateError)
	return e.Conn.Err()
}
