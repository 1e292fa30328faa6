package rping

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// newOptions opens a device of its own, which must be free of objects when the test ends.
func newOptions(t *testing.T, config verbs.Config) Options {
	t.Helper()
	device, err := config.Open("")
	check(t, err)
	t.Cleanup(func() { check(t, device.Close()) })
	return Options{Device: device, Validate: true, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler)}
}

// serveOne starts a server, and returns its address and what waits for its end.
func serveOne(t *testing.T, options Options) (string, func() (Result, error)) {
	t.Helper()
	server, err := Listen("127.0.0.1:0", options)
	check(t, err)
	wait := sync.OnceValues(func() (Result, error) { return server.ServeOne(t.Context()) })
	go wait() //nolint:errcheck // a later call returns the same
	t.Cleanup(func() { _, _ = wait() })
	return server.Addr().String(), wait
}

func TestPingsOfEverySizeOnEachLink(t *testing.T) {
	for link, config := range map[string]verbs.Config{"shm": {}, "iwarp": {DisableSharedMemory: true}} {
		t.Run(link, func(t *testing.T) {
			t.Setenv("WEFT_SHM", "on")
			for _, size := range []int{MinSize, DefaultSize, MaxSize} {
				const count = 70 // the pattern goes round after 58
				address, served := serveOne(t, newOptions(t, config))
				client, err := Client{Options: newOptions(t, config), Size: size, Count: count}.Run(t.Context(), address)
				check(t, err)
				server, err := served()
				check(t, err)
				for _, r := range []Result{client, server} {
					if r.Pings != count || r.Bytes != uint64(2*size*count) || r.Link != link {
						t.Errorf("size %d: %+v", size, r)
					}
				}
			}
		})
	}
}

func TestServerRefusesABadClient(t *testing.T) {
	offerOf := func(s *session, size uint32) offer { return offer{s.data.Addr(), s.data.RKey(), size} }
	for want, misbehave := range map[string]func(context.Context, *session) error{
		"a buffer of 65536 bytes": func(ctx context.Context, s *session) error { return s.send(ctx, offerOf(s, MaxSize+1)) },
		"its message has 0 bytes": func(ctx context.Context, s *session) error { return s.do(ctx, verbs.SendWR{}) },
		"silent for 1s":           func(context.Context, *session) error { return nil },
		verbs.StatusRemoteAccess.Error(): func(ctx context.Context, s *session) error {
			return s.send(ctx, offerOf(s, DefaultSize+1))
		},
		"data mismatch: byte 40 of 64": func(ctx context.Context, s *session) error {
			s.data.Bytes()[40]++
			return s.send(ctx, offerOf(s, DefaultSize))
		},
		"offers 10 bytes for the echo of 64": func(ctx context.Context, s *session) error {
			first := s.send(ctx, offerOf(s, DefaultSize))
			_, err := s.receive(ctx)
			return errors.Join(first, err, s.send(ctx, offerOf(s, 10)))
		},
		"disconnected": func(ctx context.Context, s *session) error {
			defer s.conn.Disconnect()
			first := s.send(ctx, offerOf(s, DefaultSize))
			_, err := s.receive(ctx)
			return errors.Join(first, err)
		},
	} {
		t.Run(want, func(t *testing.T) {
			options := newOptions(t, verbs.Config{})
			if strings.HasPrefix(want, "silent") {
				options.Timeout = time.Second
			}
			address, served := serveOne(t, options)
			s := &session{Options: newOptions(t, verbs.Config{})}
			_, err := cm.Config{Device: s.Device}.Dial(t.Context(), address, s.params(DefaultSize, verbs.RemoteRead))
			check(t, err)
			fill(s.data.Bytes(), 0)
			client, _ := s.run(t.Context(), func(ctx context.Context) error {
				defer served() //nolint:errcheck // checked below; this keeps the connection open until then
				return misbehave(ctx, s)
			})
			_, err = served()
			wantError(t, err, want)
			wantError(t, err, client.Local.String())
		})
	}
}

func TestClientNoticesAServerThatWritesNothing(t *testing.T) {
	s := &session{Options: newOptions(t, verbs.Config{})}
	listener, err := cm.Config{Device: s.Device}.Listen("127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	var server sync.WaitGroup
	defer server.Wait()
	server.Go(func() {
		if _, err := listener.Accept(t.Context(), s.params(1, 0)); err != nil {
			t.Error(err)
			return
		}
		_, _ = s.run(t.Context(), func(ctx context.Context) (err error) { // until the client hangs up
			for err == nil {
				if _, err = s.receive(ctx); err == nil {
					err = s.send(ctx, offer{})
				}
			}
			return err
		})
	})
	_, err = Client{Options: newOptions(t, verbs.Config{}), Size: DefaultSize, Count: 1}.Run(t.Context(), listener.Addr().String())
	wantError(t, err, "data mismatch: byte 0 of 64 is 0x00 instead of 0x72")
}
