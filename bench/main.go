// Bench measures Weft beside its peers and prints the results as Markdown.
// README.md describes the method, and targets.go lists the rows.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"syscall"
	"time"
)

func main() {
	var err error
	if isChild() {
		err = runChild(os.Args[2], os.Args[3])
	} else {
		err = run()
	}
	if err != nil {
		logf("bench: %v", err)
		os.Exit(1)
	}
}

// options are the flags that choose what to run; the harness holds the rest.
type options struct {
	rows, one string
	list      bool
	guest     bool
	job       job // for one
}

func parseFlags(h *harness) (options, error) {
	var o options
	flag.StringVar(&o.rows, "rows", "", "run only the rows whose id matches this `regexp`")
	flag.BoolVar(&o.list, "list", false, "list the rows' ids and run nothing")
	flag.BoolVar(&o.guest, "guest", false, "include the rows that run in the lab's guest, which needs root")
	flag.IntVar(&h.pairs, "pairs", 5, "back-to-back pairs for each row; with -one, runs")
	flag.DurationVar(&h.duration, "duration", 300*time.Millisecond, "length of a run, after a warm-up of a tenth of it")
	flag.DurationVar(&h.quiet, "quiet", 5*time.Second, "silence before idle cost is measured")
	flag.Func("cores", "wait until the cores are `near` or far before each pair (default: take them as they are)", func(value string) error {
		if h.cores = distance(value); h.cores != near && h.cores != far {
			return errors.New("write near or far")
		}
		return nil
	})
	flag.DurationVar(&h.far, "far", 120*time.Nanosecond, "probe time from which the cores count as far (-v shows the probes)")
	flag.StringVar(&h.profiles, "profile", "", "write CPU profiles of Weft's senders, receivers and relays into this `directory`")
	flag.BoolVar(&h.verbose, "v", false, "print every run and probe, and the verbs counters, on standard error")
	free := flag.Bool("unpinned", false, "let the kernel place the processes, as it does a user's programs")
	cpus := flag.String("cpus", "", "the sender's and the receiver's CPU, as `A,B` (default the first two)")
	ucx := flag.String("ucx", os.Getenv("BENCH_UCX"), "colon-separated `paths` of more ucx_perftest builds; also $BENCH_UCX")
	flag.StringVar(&h.dropIn, "dropin", os.Getenv("BENCH_DROPIN"), "the `directory` with a built drop-in's bin and lib; also $BENCH_DROPIN (default: build one)")

	flag.StringVar(&o.one, "one", "", "run this `contender` alone: "+contenderNames())
	flag.StringVar((*string)(&o.job.Transport), "transport", string(shm), "with -one: shm or tcp (net and grpc always use TCP)")
	flag.StringVar((*string)(&o.job.Work), "work", string(rate), "with -one: latency, rate or batch")
	flag.IntVar(&o.job.Size, "size", 64, "with -one: message size in `bytes`")
	flag.StringVar((*string)(&o.job.Layout), "layout", "", "with -one: pinned, unpinned, onecpu or crowded")
	flag.IntVar(&o.job.Senders, "senders", 1, "with -one weft: goroutines sharing the sending socket")
	flag.IntVar(&o.job.IdlePeers, "idle", 0, "with -one weft or verbs: idle peers at each end")
	flag.StringVar((*string)(&o.job.Verbs.Op), "op", "", "with -one verbs, cookie, ucx, perftest or guest-*: send (the default), ud, write, read or fetchadd")
	flag.BoolVar(&o.job.Verbs.Alloc, "alloc", false, "with -one verbs, cookie or copy: take the buffers from verbs.Alloc")
	flag.BoolVar(&o.job.Verbs.Wait, "wait", false, "with -one verbs: call CQ.Wait in place of spinning on Poll; with perftest or guest-*: sleep on events")
	flag.IntVar(&o.job.Verbs.Depth, "depth", 0, "with -one verbs, perftest or guest-*: `requests` in the send queue (default: to suit the job); with cookie, grpc-stream or grpc-unary: fetches outstanding (default 1)")
	flag.BoolVar(&o.job.Verbs.Keep, "keep", false, "with -one cookie: register each cookie once, in place of a use-once cookie for each request")
	flag.BoolVar(&o.job.TLS, "tls", false, "with -one weft, cookie or any grpc: use mutual TLS 1.3")
	flag.StringVar((*string)(&o.job.Attached), "attached", "", "with -one weft or cookie: a third process hosts the node of this `end`, sender or receiver")
	flag.StringVar((*string)(&o.job.Call), "call", "", "with -one calls-c or calls-go: the `call` to time: "+callNames())
	flag.BoolVar(&o.job.Peak, "peak", false, "with -one mpi-*: the best bandwidth from 64 KiB up to -size")
	flag.Parse()

	switch {
	case flag.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; choose rows with -rows", flag.Arg(0))
	case h.pairs < 1 || h.duration <= 0:
		return o, errors.New("-pairs and -duration must be positive")
	}
	h.layout, h.ucx = pinned, filepath.SplitList(*ucx)
	if *free {
		h.layout = unpinned
	}
	return o, errors.Join(o.job.check(), h.chooseCPUs(*cpus))
}

func run() (err error) {
	h := &harness{found: map[string][]contender{}}
	o, err := parseFlags(h)
	if err != nil {
		return err
	}
	rows, err := selectRows(o.rows)
	if err != nil {
		return err
	}
	if o.list {
		for _, r := range rows {
			fmt.Printf("%-42s %s\n", r.id, r.title)
		}
		return nil
	}
	if !o.guest {
		if rows = slices.DeleteFunc(rows, func(r row) bool { return r.inGuest }); len(rows) == 0 {
			return errors.New("those rows boot the lab's guest, which needs root; add -guest")
		}
	}

	if h.profiles != "" {
		if err := os.MkdirAll(h.profiles, 0o750); err != nil {
			return err
		}
	}
	if h.tmp, err = os.MkdirTemp("", "weft-bench"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.guest.powerOff(), os.RemoveAll(h.tmp)) }()
	// The probe needs two threads at once, whatever GOMAXPROCS the children inherit.
	runtime.GOMAXPROCS(max(2, runtime.GOMAXPROCS(0)))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if o.one != "" {
		return h.runAlone(ctx, o.one, o.job)
	}
	return h.report(ctx, rows)
}

func selectRows(pattern string) ([]row, error) {
	re, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return !re.MatchString(r.id) })
	if len(rows) == 0 {
		return nil, fmt.Errorf("no row matches %q; -list shows them", pattern)
	}
	return rows, nil
}
