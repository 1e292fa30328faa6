package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var privateSizes = []int{0, 1, 255, cm.MaxPrivateData}

func TestARequestShowsTheClientsTerms(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for _, size := range privateSizes {
			question, answer := rig.Noise(size), rig.Noise(cm.MaxPrivateData-size)
			var client, server *cm.Conn
			var request *cm.Request
			t.Together(func() { client = t.Keep(s.dial(cm.Params{PrivateData: question, IRD: 2, ORD: 3})) }, func() {
				request = s.next()
				ird, ord := request.ReadLimits()
				t.Want(bytes.Equal(request.PrivateData(), question) && ird == 2 && ord == 3,
					"the request has IRD %d, ORD %d and %x", ird, ord, request.PrivateData())
				server = t.Keep(request.Accept(t.Context(), cm.Params{PrivateData: answer}))
			})
			t.Want(request.LocalAddr() == s.Addr() && request.RemoteAddr() == client.LocalAddr(),
				"the request is from %v to %v", request.RemoteAddr(), request.LocalAddr())
			t.Want(bytes.Equal(server.PrivateData(), question) && bytes.Equal(client.PrivateData(), answer),
				"the server has %x and the client %x", server.PrivateData(), client.PrivateData())

			// A request has one answer, and a second spoils nothing.
			wantOpError(t, request.Reject(nil), "reject")
			wantOpError(t, rig.ErrOf(request.Accept(t.Context(), cm.Params{})), "accept")
			t.EndOf(client).Reaches(t.EndOf(server))
		}
	})
}

func TestARejectionCarriesPrivateData(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for _, size := range privateSizes {
			reason := rig.Noise(size)
			got := s.turnedDown(func(request *cm.Request) {
				t.WantError(request.Reject(make([]byte, cm.MaxPrivateData+1)), syscall.EINVAL, "private data")
				t.Must(request.Reject(reason))
				wantOpError(t, rig.ErrOf(request.Accept(t.Context(), cm.Params{})), "accept")
			})
			t.Want(bytes.Equal(got, reason), "the rejection has %x, want %x", got, reason)
		}
		s.works()
	})
}

func TestAFailedAcceptRejects(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for want, params := range map[error]cm.Params{
			syscall.EINVAL: {IRD: -2},
			io.ErrNoProgress: {Prepare: func(c *cm.Conn) error {
				return errors.Join(rig.ErrOf(c.Register(make([]byte, 8), 0)), io.ErrNoProgress)
			}},
		} {
			s.turnedDown(func(request *cm.Request) { t.WantError(rig.ErrOf(request.Accept(t.Context(), params)), want) })
		}
	})
}

func TestAPortWithNoListenerRefuses(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		// A socket that is bound but does not listen keeps other programs off the port.
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		t.Must(err)
		defer unix.Close(fd)
		t.Must(unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
		name, err := unix.Getsockname(fd)
		t.Must(err)
		s.address = fmt.Sprint("127.0.0.1:", name.(*unix.SockaddrInet4).Port)

		_, err = s.dial(cm.Params{})
		t.WantError(err, syscall.ECONNREFUSED, s.address)
		_, rejected := errors.AsType[*cm.RejectError](err)
		t.Want(!rejected, "a refusal passes for a rejection")
	})
}

// plainListener is a TCP port that is not Weft's, which s's clients dial from now on.
func plainListener(t *rig.T, s *service) net.Listener {
	listener, err := net.Listen("tcp", anyPort)
	t.Must(err)
	t.Own(listener.Close)
	s.address = listener.Addr().String()
	return listener
}

func TestContextsEndWaits(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		t.WantError(rig.ErrOf(s.Accept(t.Briefly(), cm.Params{})), context.DeadlineExceeded)

		// Nobody takes the request.
		t.WantError(rig.ErrOf(s.client.Dial(t.Briefly(), s.address, cm.Params{})), context.DeadlineExceeded, s.address)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(rig.Moment, cancel)
		t.WantError(rig.ErrOf(s.client.Dial(ctx, s.address, cm.Params{})), context.Canceled)
		s.works() // Accept passes over those two

		plainListener(t, s)
		t.WantError(rig.ErrOf(s.client.Dial(t.Briefly(), s.address, cm.Params{})), context.DeadlineExceeded, s.address)
	})
}

func TestAContextHasNoEffectOnceConnected(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		ctx, cancel := context.WithCancel(t.Context())
		var client, server *cm.Conn
		t.Together(
			func() { client = t.Keep(s.client.Dial(ctx, s.address, cm.Params{})) },
			func() { server = t.Keep(s.Accept(ctx, cm.Params{})) },
		)
		cancel()
		t.Quiet(client.CQ)
		t.EndOf(client).Reaches(t.EndOf(server))
	})
}

func TestAcceptingAClientThatGaveUpFails(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		ctx, giveUp := context.WithCancel(t.Context())
		var request *cm.Request
		t.Together(
			func() { t.WantError(rig.ErrOf(s.client.Dial(ctx, s.address, cm.Params{})), context.Canceled) },
			func() { request = s.next(); giveUp() },
		)
		t.WantText(rig.ErrOf(request.Accept(t.Context(), cm.Params{})), request.RemoteAddr().String(), "handshake")
	})
}

// nonsense is what a program that speaks something else, or bad MPA, might send.
var nonsense = []string{
	"HTTP/1.1 400 Bad Request\r\n\r\n",
	string(rig.Noise(3000)),
	"MPA ID Req Frame\x40\x02\xff\xff", // more private data than RFC 5044 allows
	"MPA ID Rep Frame\x40\x02\xff\xff",
	"MPA ID Req Frame\x40\x63\x00\x00", // an unknown revision
}

func TestBadAndSilentClientsDoNotBlockAListener(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		client := func(says string) net.Conn {
			conn, err := net.Dial("tcp", s.address)
			t.Must(err)
			t.Own(conn.Close)
			t.Must(errors.Join(conn.SetDeadline(time.Now().Add(rig.Patience)), rig.ErrOf(io.WriteString(conn, says))))
			return conn
		}
		for _, says := range slices.Repeat([]string{"", "MPA ID", "MPA ID Req Frame\x40\x01\x00\x10half"}, 20) {
			client(says)
		}
		t.Must(client("").Close())
		for _, says := range nonsense {
			_, err := io.ReadAll(client(says))
			t.Want(!errors.Is(err, os.ErrDeadlineExceeded), "the listener keeps a client that said %.30q", says)
		}
		s.works()
		t.WantError(rig.ErrOf(s.Next(t.Briefly())), context.DeadlineExceeded)
	})
}

func TestAServerThatSpeaksSomethingElseIsNamed(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		listener := plainListener(t, s)
		for _, says := range append(nonsense, "") {
			t.Together(func() { t.WantText(rig.ErrOf(s.dial(cm.Params{})), s.address, "MPA|iWARP|handshake", `^[ -~]*$`) }, func() {
				conn, err := listener.Accept()
				t.Must(err)
				t.Own(conn.Close)
				t.Must(rig.ErrOf(io.WriteString(conn, says)))
				_ = conn.(*net.TCPConn).CloseWrite() // the client may have hung up already
			})
		}
	})
}

func TestManyClientsDialAtOnce(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		const count = 100
		var clients, servers [count]*cm.Conn
		var workers []func()
		for i := range count {
			workers = append(workers, func() { clients[i] = t.Keep(s.dial(cm.Params{PrivateData: []byte{byte(i)}})) }, func() {
				server := t.Keep(s.Accept(t.Context(), cm.Params{}))
				servers[server.PrivateData()[0]] = server
			})
		}
		t.Together(workers...)
		for i, client := range clients {
			t.EndOf(client).Reaches(t.EndOf(servers[i]))
		}
	})
}

func TestClosingAListenerEndsWaitsButNotConnections(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		client, server := s.works()
		t.Together(
			func() { t.WantError(rig.ErrOf(s.Accept(t.Context(), cm.Params{})), net.ErrClosed) },
			func() { time.Sleep(rig.Moment); t.Must(s.Close()) },
		)
		t.WantError(s.Close(), net.ErrClosed)
		t.WantError(rig.ErrOf(s.Next(t.Context())), net.ErrClosed)
		client.Reaches(server)

		s.Listener = s.serverHost.Listen(cm.SpaceTCP, s.address) // the port is free at once
		s.works()
	})
}

func TestClosingAListenerDropsOnlyTheRequestsNotTaken(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		results := make(chan error, 2)
		dial := func() {
			conn, err := s.dial(cm.Params{})
			if results <- err; err == nil {
				t.Own(conn.Close)
			}
		}
		t.Together(dial, dial, func() {
			request := s.next()
			time.Sleep(rig.Moment)
			t.Must(s.Close())
			dropped := <-results
			t.Want(dropped != nil && t.Context().Err() == nil, "the dropped client got error %v", dropped)
			t.Keep(request.Accept(t.Context(), cm.Params{}))
			t.Must(<-results)
		})
	})
}

func TestADeviceStaysOpenForItsListener(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		t.Must(s.serverHost.PD.Close())
		t.WantError(s.Device().Close(), verbs.ErrBusy, "listener")
		s.works()
	})
}
