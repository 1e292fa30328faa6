package pingpong

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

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

// eachTool runs test with the options of each of the four tools, over shared memory and over the network.
func eachTool(t *testing.T, test func(*testing.T, Options)) {
	for _, shm := range []string{"on", "off"} {
		for name, o := range map[string]Options{
			"rc": {Type: verbs.RC, QueuePairs: 1}, "uc": {Type: verbs.UC, QueuePairs: 1}, "ud": {Type: verbs.UD, QueuePairs: 1},
			"srq": {Type: verbs.RC, Shared: true, QueuePairs: 5},
		} {
			o.Port, o.GIDIndex, o.MTU, o.Size, o.Iterations, o.RecvDepth, o.Check, o.Timeout = 1, -1, 1024, 1000, 53, 8, true, time.Minute
			t.Run(name+"/shm_"+shm, func(t *testing.T) {
				t.Setenv("WEFT_SHM", shm)
				test(t, o)
			})
		}
	}
}

// serve starts a server, and returns its address and what waits for its end.
func serve(t *testing.T, o Options) (string, func() (Result, error)) {
	t.Helper()
	server, err := Listen("127.0.0.1:0")
	check(t, err)
	wait := sync.OnceValues(func() (Result, error) { return server.Serve(t.Context(), o) })
	go wait() //nolint:errcheck // a later call returns the same
	t.Cleanup(func() { _, _ = wait() })
	return server.Addr().String(), wait
}

func TestBothEndsFinish(t *testing.T) {
	eachTool(t, func(t *testing.T, base Options) {
		for name, vary := range map[string]func(*Options){
			"plain":          func(*Options) {},
			"events and GID": func(o *Options) { o.Events, o.GIDIndex = true, 0 },
			"empty":          func(o *Options) { o.Size = 0 },
			"inline":         func(o *Options) { o.Size = 8 },
			"one iteration":  func(o *Options) { o.Iterations = 1 },
			"fewest posted":  func(o *Options) { o.RecvDepth = o.QueuePairs },
			"large": func(o *Options) {
				if o.Size = 300_000; o.Type == verbs.UD {
					o.Size = 4096
				}
			},
		} {
			o := base
			vary(&o)
			check(t, o.Validate())
			address, served := serve(t, o)
			client, clientErr := Dial(t.Context(), address, o)
			server, serverErr := served()
			if clientErr != nil || serverErr != nil {
				t.Fatalf("%s: client: %v; server: %v", name, clientErr, serverErr)
			}
			if client.Iterations != o.Iterations || server.Iterations != o.Iterations || len(client.Local) != o.QueuePairs ||
				!slices.Equal(client.Local, server.Remote) || !slices.Equal(client.Remote, server.Local) {
				t.Errorf("%s: client %+v, server %+v", name, client, server)
			}
			if sentGID := client.Local[0].GID != (verbs.GID{}); sentGID != (o.GIDIndex >= 0) {
				t.Errorf("%s: the client sent %v", name, client.Local[0])
			}
		}
	})
}

func TestAnInterruptedClientEndsTheServer(t *testing.T) {
	eachTool(t, func(t *testing.T, o Options) {
		o.Iterations, o.Timeout = 1<<40, time.Hour
		address, served := serve(t, o)
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		o.ShowRemote = func([]verbs.Endpoint) { time.AfterFunc(10*time.Millisecond, interrupt) }
		client, err := Dial(ctx, address, o)
		if !errors.Is(err, errInterrupted) {
			t.Fatalf("the client ended with %v", err)
		}
		_, err = served()
		wantError(t, err, "the peer went away")
		wantError(t, err, fmt.Sprintf("(local QP %#06x, remote QP %#06x)", client.Remote[0].QPN, client.Local[0].QPN))
	})
}

func TestDifferentSizesAreNamed(t *testing.T) {
	eachTool(t, func(t *testing.T, o Options) {
		for _, clientSize := range []int{o.Size - 1, o.Size + 1} {
			address, served := serve(t, o)
			client := o
			client.Size = clientSize
			if _, err := Dial(t.Context(), address, client); err == nil {
				t.Error("the client succeeded")
			}
			_, err := served()
			wantError(t, err, "the same -s")
		}
	})
}

// stockClient sets up as the original does, which closes the control connection. Its message is not yet sent.
func stockClient(t *testing.T, address string, o Options) *rally {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	check(t, err)
	defer conn.Close()
	q, err := openQueues(o, verbs.Config{})
	check(t, err)
	t.Cleanup(func() { check(t, q.close()) })
	remote, err := swapAsClient(conn, q.endpoints(), o.records())
	check(t, err)
	r, err := newRally(q, remote, true)
	check(t, err)
	return r
}

func TestAClosedControlConnectionIsNoFailure(t *testing.T) {
	eachTool(t, func(t *testing.T, o Options) {
		address, served := serve(t, o)
		client := stockClient(t, address, o)
		time.Sleep(3 * lastWords / 2)
		check(t, client.play(t.Context(), func() {}))
		_, err := served()
		check(t, err)
	})
}

func TestALostMessageEndsTheRun(t *testing.T) {
	o := Options{Type: verbs.UD, QueuePairs: 1, Port: 1, MTU: 1024, Size: 8, Iterations: 1, RecvDepth: 1, Timeout: 2 * time.Second}
	address, served := serve(t, o)
	client := stockClient(t, address, o)
	client.lanes[0].send.QKey++ // which has it dropped
	check(t, client.sendIfDue(&client.lanes[0]))
	_, err := served()
	wantError(t, err, "nothing from the peer for 2s (--timeout); UD does not resend a lost message")
}

func TestEachEndChecksTheData(t *testing.T) {
	o := Options{QueuePairs: 1, Port: 1, MTU: 1024, Size: 2 * os.Getpagesize(), Iterations: 1, RecvDepth: 1, Check: true, Timeout: time.Minute}
	address, served := serve(t, o)
	client := stockClient(t, address, o)
	client.outbound[os.Getpagesize()]++
	check(t, client.sendIfDue(&client.lanes[0]))
	_, err := served()
	wantError(t, err, "invalid data in page 1")

	address, _ = serve(t, o)
	client = stockClient(t, address, o)
	client.outbound = slices.Clone(client.outbound) // what it expects is no longer what it sends
	client.outbound[o.Size-1]++
	wantError(t, client.play(t.Context(), func() {}), "the message that came back differs")
}

func TestServerPassesOverConnectionsThatSendNothing(t *testing.T) {
	o := Options{QueuePairs: 1, Port: 1, MTU: 1024, Size: 8, Iterations: 1, RecvDepth: 1, Timeout: time.Hour}
	server, err := Listen("127.0.0.1:0")
	check(t, err)
	address, strangers, served := server.Addr().String(), make(chan error, 2), make(chan error, 1)
	server.Stranger = func(err error) { strangers <- err }
	go func() {
		_, err := server.Serve(t.Context(), o)
		served <- err
	}()
	lingering, err := net.Dial("tcp", address)
	check(t, err)
	defer lingering.Close()
	brief, err := net.Dial("tcp", address)
	check(t, err)
	check(t, brief.Close())
	wantError(t, <-strangers, brief.LocalAddr().String()+" hung up without a word")
	_, err = Dial(t.Context(), address, o)
	check(t, err)
	check(t, <-served)
}
