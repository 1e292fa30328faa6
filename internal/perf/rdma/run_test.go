package rdma

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"runtime"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/perf"
)

// run returns the results, which must be the same at both ends.
func run(t *testing.T, client, server *Session) []Result {
	t.Helper()
	serving, leading := start(server), start(client)
	ours, theirs := <-leading, <-serving
	if err := errors.Join(ours.err, theirs.err); err != nil {
		t.Fatal(err)
	}
	if want := len(client.Options.sizes()); len(ours.value) != want || len(theirs.value) != want {
		t.Fatalf("got %d and %d results, want %d", len(ours.value), len(theirs.value), want)
	}
	for i, r := range ours.value {
		if theirs.value[i].Rate != r.Rate {
			t.Errorf("the client has %+v but the server %+v", r, theirs.value[i])
		}
	}
	return ours.value
}

func checkResult(t *testing.T, o *Options, r Result) {
	t.Helper()
	directions := uint64(1)
	if o.Bidirectional {
		directions = 2
	}
	if want := o.Iterations * uint64(o.QueuePairs); o.Duration == 0 && (r.Iterations != want || r.Messages != directions*want) {
		t.Errorf("got %+v, want %d iterations", r, want)
	}
	if r.Lost >= r.Messages || o.reliable() && r.Lost > 0 || r.Rate <= 0 || r.PeakRate < r.Rate {
		t.Errorf("got %+v", r)
	}
	if l := r.Latency; o.Latency && (r.Times.Count() != r.Iterations-r.Lost || l.Min <= 0 || l.Min > l.P50 || l.P50 > l.P99 || l.P99 > l.Max) {
		t.Errorf("got %d times for %+v: %+v", r.Times.Count(), r, l)
	}
}

var variants = map[string]func(*Options){
	"plain":    func(*Options) {},
	"duration": func(o *Options) { o.Duration = 10 * time.Millisecond },
	"cm":       func(o *Options) { o.UseCM = true },
	"heap":     func(o *Options) { o.Memory, o.Inline, o.AtomicType = HeapMemory, 0, CompareSwap },
	"events":   func(o *Options) { o.Events = true },
	"one byte": func(o *Options) { o.Size = 1 },
	"large":    func(o *Options) { o.Size, o.Iterations = 300<<10+1, 3 },
	"sweep":    func(o *Options) { o.AllSizes, o.Iterations = true, 2 },
	"shallow":  func(o *Options) { o.TxDepth, o.RxDepth, o.Reads = 1, 1, 1 },
	"lists": func(o *Options) {
		o.QueuePairs, o.Bidirectional, o.PostList, o.TxDepth, o.SignalEvery = 3, true, 7, 16, 5
	},
	"srq":      func(o *Options) { o.UseSRQ, o.RxDepth = true, 32 },
	"many srq": func(o *Options) { o.UseSRQ, o.QueuePairs, o.UseCM = true, 4, true },
}

// TestEveryTool runs each tool with each variant that it takes, over each link.
func TestEveryTool(t *testing.T) {
	for link, shm := range map[string]string{"shm": "on", "iwarp": "off"} {
		t.Run(link, func(t *testing.T) {
			t.Setenv("WEFT_SHM", shm)
			for name, o := range combinations() {
				t.Run(name, func(t *testing.T) {
					client, server := connect(t, o)
					for _, r := range run(t, client, server) {
						if checkResult(t, &o, r); o.Connection != "UD" && r.Link != link {
							t.Errorf("the link is %q", r.Link)
						}
					}
				})
			}
		})
	}
}

func combinations() map[string]Options {
	all := make(map[string]Options)
	for _, tool := range Tools() {
		for _, connection := range tool.Connections() {
			for name, change := range variants {
				for _, verify := range []bool{false, true} {
					o := tool.Defaults()
					o.Connection, o.Verify, o.Iterations = connection, verify, 50
					if tool.Verb != Atomic {
						o.Size = 1001
					}
					// A whole sweep is slow, so one tool stands for all.
					sweeps := verify && (connection == "UD" || connection == "RC" && tool == Tool{Verb: Write})
					if change(&o); o.Check() == nil && (sweeps || !o.AllSizes) {
						all[fmt.Sprintf("%v/%s/%s/verify=%v", tool, connection, name, verify)] = o
					}
				}
			}
		}
	}
	return all
}

// A byte of the data's source keeps changing during the run. The memory is outside
// Go's heap, so the race detector does not object.
func TestVerifyCatchesCorruption(t *testing.T) {
	t.Setenv("WEFT_SHM", "on") // over TCP the CRC might catch it first
	for _, tool := range Tools() {
		for _, connection := range tool.Connections() {
			t.Run(fmt.Sprint(tool, "/", connection), func(t *testing.T) {
				o := tool.Defaults()
				o.Connection, o.Verify, o.Duration, o.RxDepth = connection, true, time.Minute, 16
				want, slot := "the counter of queue pair 0|the atomic returned", 0
				if tool.Verb != Atomic {
					o.Size, want, slot = 100, "message 5 of pass .*: byte 3 is", 5
				}
				client, server := connect(t, o)
				holder := client
				if tool.Verb.Fetches() {
					holder = server
				}
				serving, leading := start(server), start(client)
				for spoilt := holder.memory.slot(source, 0, slot); len(leading) == 0; runtime.Gosched() {
					spoilt[3]++
				}
				ours, theirs := (<-leading).err, (<-serving).err
				if !errors.Is(errors.Join(ours, theirs), ErrCorrupt) {
					t.Fatalf("the client got %v and the server %v", ours, theirs)
				}
				wantMatch(t, ours, want)
				wantMatch(t, theirs, want)
			})
		}
	}
}

func TestVerifyChecksReturnedValuesAndTheSumApart(t *testing.T) {
	o := Tool{Verb: Atomic}.Defaults()
	o.Verify, o.Iterations = true, 10
	client, server := connect(t, o)
	run(t, client, server)
	if got := binary.NativeEndian.Uint64(server.memory.slot(source, 0, 0)); got != counterStart+10 {
		t.Errorf("the counter is %d above its start, want 10", got-counterStart)
	}
	client.memory.slot(sink, 0, 9)[0]++
	wantError(t, client.verifyPass(tally{}, tally{}), "message 9", "the atomic returned")
	wantError(t, server.verifyPass(tally{}, tally{}), "after 20 atomics the counter")
}

// A datagram with the wrong Q_Key is dropped, which makes loss exact.
func TestLossIsCounted(t *testing.T) {
	lossy := func(t *testing.T, latency bool, qps int) (client, server *Session) {
		o := Tool{Send, latency}.Defaults()
		o.Connection, o.Size, o.Iterations, o.QueuePairs, o.Verify = "UD", 64, 2, qps, true
		client, server = connect(t, o)
		client.lanes[0].destination.QKey++
		return client, server
	}
	t.Run("half of a stream", func(t *testing.T) {
		client, server := lossy(t, false, 2)
		if r := run(t, client, server)[0]; r.Messages != 4 || r.Lost != 2 {
			t.Errorf("got %+v, want 2 of 4 lost", r)
		}
	})
	t.Run("everything", func(t *testing.T) {
		for _, latency := range []bool{false, true} {
			client, server := lossy(t, latency, 1)
			serving := start(server)
			wantError(t, (<-start(client)).err, "are all being lost")
			wantError(t, (<-serving).err, "are all being lost")
		}
	})
	t.Run("one ping", func(t *testing.T) {
		client, server := lossy(t, true, 1)
		serving := start(server)
		ours, _, err := client.leadPass(pass{Number: 9, Size: 64, Count: 2}, new(perf.Histogram))
		if err != nil || ours.Sent != 1 || ours.Unanswered != 1 {
			t.Errorf("got %+v, %v; want one unanswered ping", ours, err)
		}
		client.lanes[0].destination.QKey--
		if err := errors.Join((<-start(client)).err, (<-serving).err); err != nil {
			t.Errorf("the run did not go on: %v", err)
		}
	})
}

func TestMeasuringLoopsDoNotAllocate(t *testing.T) {
	t.Setenv("WEFT_SHM", "on")
	for _, tool := range Tools() {
		o := tool.Defaults()
		o.Size, o.Iterations = 8, 10000
		client, server := connect(t, o)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		run(t, client, server)
		runtime.ReadMemStats(&after)
		// The control messages take a few hundred.
		if n := after.Mallocs - before.Mallocs; n > o.Iterations/4 {
			t.Errorf("%v allocated %d times in %d iterations", tool, n, o.Iterations)
		}
	}
}

func TestResultArithmetic(t *testing.T) {
	var out, back flow
	out.add(tally{Sent: 100, Elapsed: time.Second, Peak: 500}, tally{Received: 80, Receiving: 2 * time.Second}, true)
	back.add(tally{Sent: 30, Elapsed: time.Second, Peak: 70}, tally{}, false)
	back.add(tally{Sent: 31, Unanswered: 1, Elapsed: 2 * time.Second, Peak: 50}, tally{}, false)
	want := Result{Size: 8, Iterations: 100, Messages: 161, Lost: 21, Seconds: 3, Rate: 40 + 20, PeakRate: 40 + 70}
	if got := resultOf(8, out, back); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got := resultOf(8, flow{}, flow{}); math.IsNaN(got.Rate) {
		t.Errorf("an empty flow gives %+v", got)
	}
}
