package rdma

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var testConfig = Config{Port: 1, Addr: netip.MustParseAddr("127.0.0.1"), Timeout: time.Minute}

// An outcome is what one end's call returned.
type outcome[T any] struct {
	value T
	err   error
}

func inBackground[T any](f func() (T, error)) <-chan outcome[T] {
	done := make(chan outcome[T], 1)
	go func() {
		value, err := f()
		done <- outcome[T]{value, err}
	}()
	return done
}

func listen(t *testing.T, tool Tool, config Config) *Listener {
	t.Helper()
	listener, err := Listen(tool, 0, config)
	if err != nil {
		t.Fatal(err)
	}
	return listener
}

func accept(ctx context.Context, listener *Listener) <-chan outcome[*Session] {
	return inBackground(func() (*Session, error) { return listener.Accept(ctx) })
}

func closeAtEnd(t *testing.T, s *Session, err error) *Session {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

func connect(t *testing.T, o Options) (client, server *Session) {
	t.Helper()
	listener := listen(t, o.Tool, testConfig)
	accepted := accept(t.Context(), listener)
	client, err := Dial(t.Context(), listener.Addr().String(), o, testConfig)
	closeAtEnd(t, client, err)
	got := <-accepted
	return client, closeAtEnd(t, got.value, got.err)
}

func start(s *Session) <-chan outcome[[]Result] {
	return inBackground(func() (results []Result, err error) {
		err = s.Run(func(r Result) { results = append(results, r) })
		return results, err
	})
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got the error %v, want one with %q", err, part)
		}
	}
}

func wantMatch(t *testing.T, err error, pattern string) {
	t.Helper()
	if err == nil || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Errorf("got the error %v, want one that matches %q", err, pattern)
	}
}

// impostor connects to a server and writes text.
func impostor(t *testing.T, listener *Listener, text string) {
	t.Helper()
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_, _ = io.WriteString(conn, text) // the server may hang up before the end
}

const stockGreeting = "6.06\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

func TestClientNamesAServerThatIsNotWeft(t *testing.T) {
	for answer, want := range map[string]string{stockGreeting: `began with "6.06"`, "": "said nothing for 1s"} {
		stranger, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		served := inBackground(func() (int64, error) {
			conn, err := stranger.Accept()
			if err != nil {
				return 0, err
			}
			defer conn.Close()
			_, _ = io.WriteString(conn, answer)
			return io.Copy(io.Discard, conn)
		})
		config := testConfig
		if answer == "" {
			config.Timeout = MinTimeout
		}
		_, err = Dial(t.Context(), stranger.Addr().String(), Tool{Verb: Send}.Defaults(), config)
		wantError(t, err, stranger.Addr().String(), "not one of Weft's perftest tools", want)
		_ = stranger.Close()
		<-served
	}
}

func TestServerPassesOverAStranger(t *testing.T) {
	tool := Tool{Verb: Send}
	listener, strangers := listen(t, tool, testConfig), make(chan error, 2)
	listener.Stranger = func(err error) { strangers <- err }
	accepted := accept(t.Context(), listener)
	impostor(t, listener, stockGreeting)
	wantError(t, <-strangers, "not one of Weft's perftest tools", "6.06")
	client, err := Dial(t.Context(), listener.Addr().String(), tool.Defaults(), testConfig)
	closeAtEnd(t, client, err)
	server := <-accepted
	closeAtEnd(t, server.value, server.err)
}

func TestBothEndsLearnOfARefusal(t *testing.T) {
	for want, tool := range map[string]Tool{
		"the server is ib_send_bw but the client is ib_read_lat": {Read, true},
		"not today": {Send, false},
	} {
		listener := listen(t, Tool{Verb: Send}, testConfig)
		listener.Approve = func(Options) error { return errors.New("not today") }
		accepted := accept(t.Context(), listener)
		_, err := Dial(t.Context(), listener.Addr().String(), tool.Defaults(), testConfig)
		wantError(t, err, want)
		wantError(t, (<-accepted).err, want)
	}
}

func TestServerRefusesABadClient(t *testing.T) {
	proposal := func(change func(*Options)) string {
		o := Tool{Verb: Send}.Defaults()
		change(&o)
		return line(t, kindOptions, o)
	}
	for want, text := range map[string]string{
		"-s is 4294967295":              proposal(func(o *Options) { o.Size = 1<<32 - 1 }),
		"-q times the largest size":     proposal(func(o *Options) { o.QueuePairs, o.AllSizes = 1000, true }),
		"-q times the depth":            proposal(func(o *Options) { o.QueuePairs, o.TxDepth = maxQueuePairs, maxDepth }),
		"-I is 1000000":                 proposal(func(o *Options) { o.Inline = 1e6 }),
		"has 0 queue pairs":             proposal(func(*Options) {}) + line(t, kindAddress, address{}),
		"bad control message":           "options [\n",
		`"pass" in place of "options"`:  "pass {}\n",
		"control message of more than ": strings.Repeat("x", maxLine+1),
	} {
		listener := listen(t, Tool{Verb: Send}, testConfig)
		accepted := accept(t.Context(), listener)
		impostor(t, listener, greeting+text)
		wantError(t, (<-accepted).err, want)
	}
}

func TestServerRefusesAPassThatWasNotAgreed(t *testing.T) {
	o := Tool{Verb: Write}.Defaults()
	o.Size, o.Verify = 64, true
	for _, p := range []pass{{Size: 65, Count: 1}, {Size: 0, Count: 1}, {Size: 64, Count: 513}, {Size: 64, Count: 1, WarmUp: true}} {
		client, server := connect(t, o)
		client.control.send(kindPass, p)
		wantError(t, (<-start(server)).err, "a pass that was not agreed")
	}
}

func TestSilentPeerIsGivenUp(t *testing.T) {
	config := testConfig
	config.Timeout = MinTimeout
	listener := listen(t, Tool{Verb: Send}, config)
	accepted := accept(t.Context(), listener)
	impostor(t, listener, greeting)
	wantError(t, (<-accepted).err, "the client at 127.0.0.1 has been silent for 1s")
}

// Whichever end goes, and however, the other stops in the middle of an endless pass.
func TestEitherEndStopsTheOther(t *testing.T) {
	endings := map[string]func(*Session){
		"gave up: interrupted": func(s *Session) { s.control.end(errors.New("interrupted")) },
		"went away in mid-run": func(s *Session) { _ = s.control.conn.Close() },
	}
	for _, tool := range Tools() {
		for want, end := range endings {
			for _, role := range []string{"client", "server"} {
				t.Run(fmt.Sprint(tool, "/", role, " ", want), func(t *testing.T) {
					o := tool.Defaults()
					o.Duration = time.Hour
					client, server := connect(t, o)
					victim, survivor := client, server
					if role == "server" {
						victim, survivor = server, client
					}
					ended, survived := start(victim), start(survivor)
					for posted(client) < 100 {
						time.Sleep(time.Millisecond)
					}
					end(victim)
					qps := fmt.Sprintf("local QP %#06x, remote QP %#06x", survivor.Local[0].QPN, victim.Local[0].QPN)
					wantError(t, (<-survived).err, "the "+role+" at 127.0.0.1 "+want, qps)
					if (<-ended).err == nil {
						t.Error("the end that stopped reports success")
					}
				})
			}
		}
	}
}

func posted(s *Session) uint64 {
	c := s.device.Counters()
	return c.Sends + c.Writes + c.Reads + c.Atomics
}

func TestInterruptedClientReportsWhatItMeasured(t *testing.T) {
	cases := map[Options]bool{} // whether the client can tell the figures alone
	for _, tool := range Tools() {
		cases[tool.Defaults()] = true
	}
	datagrams, bothWays := Tool{Verb: Send}.Defaults(), Tool{Verb: Write}.Defaults()
	datagrams.Connection, bothWays.Bidirectional = "UD", true
	cases[datagrams], cases[bothWays] = false, false
	for o, wantResult := range cases {
		t.Run(fmt.Sprint(o.Tool, "/", wantResult), func(t *testing.T) {
			o.Duration = time.Hour
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			listener := listen(t, o.Tool, testConfig)
			accepted := accept(t.Context(), listener)
			client, err := Dial(ctx, listener.Addr().String(), o, testConfig)
			closeAtEnd(t, client, err)
			server := <-accepted
			following, leading := start(closeAtEnd(t, server.value, server.err)), start(client)
			awaitMeasuring(client)
			interrupt()
			ours, theirs := <-leading, <-following
			if ours.err == nil || theirs.err == nil || len(theirs.value) > 0 || (len(ours.value) == 1) != wantResult {
				t.Fatalf("the client has %+v, and the server %+v", ours, theirs)
			}
			for _, r := range ours.value {
				if checkResult(t, &o, r); !r.Partial {
					t.Errorf("%+v is not marked as partial", r)
				}
			}
		})
	}
}

// awaitMeasuring returns once a client is well past its warm-up.
func awaitMeasuring(client *Session) {
	awaitMore := func(count uint64) {
		for goal := posted(client) + count; posted(client) < goal; {
			time.Sleep(time.Millisecond)
		}
	}
	awaitMore(1)
	time.Sleep(5 * warmUpTime)
	awaitMore(4 * uint64(client.Options.TxDepth))
}
