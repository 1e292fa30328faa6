package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/testcert"
)

// childArg, as the first argument, makes this program one of its own children.
const childArg = "child"

func isChild() bool { return len(os.Args) == 4 && os.Args[1] == childArg }

// roles are the things a child can be, by the name that follows childArg.
var roles = map[string]func(spec) error{
	"calls": runCalls,
	"end":   runEnd,
	"hub":   runHub,
	"peers": runPeers,
	"relay": runRelay,
}

// A spec tells a child what to do.
type spec struct {
	Contender string // a key of parties
	Job       job
	Hosts     []string // loopback addresses to bind: one, except for idle peers
	Hubs      []string // the addresses that idle peers visit
	Sender    bool
	TLS       testcert.Files // if the job has TLS
	Profile   string         // file for a CPU profile of the measured run, or empty
	Verbose   bool
}

func (s spec) side() side {
	if s.Sender {
		return sending
	}
	return receiving
}

// A party is one end of a contender written in Go.
type party interface {
	// Addr is what the other end passes to Join.
	Addr() string
	Join(peer string) (traffic, error)
	Close() error
}

// A traffic is the work of one end. It runs twice: to warm up, and to be measured.
type traffic interface {
	// drive sends for about d, and returns the number of one-way messages once the last has arrived.
	drive(d time.Duration) (uint64, error)
	// serve is the other end of one call of drive.
	serve() (uint64, error)
	// check follows each run at both ends, off the clock.
	check() error
}

func runChild(role, encoded string) error {
	var s spec
	if err := json.Unmarshal([]byte(encoded), &s); err != nil {
		return err
	}
	run, ok := roles[role]
	if !ok {
		return fmt.Errorf("unknown role %q", role)
	}
	return run(s)
}

// runEnd is one end of a pair. It follows the dialogue described in pair.go.
func runEnd(s spec) error {
	p, err := parties[s.Contender](s)
	if err != nil {
		return err
	}
	if err := announce(p, s.Job.IdlePeers); err != nil {
		return err
	}
	in := bufio.NewReader(os.Stdin)
	var peer string
	if _, err := fmt.Fscanln(in, &peer); err != nil {
		return err
	}
	t, err := p.Join(peer)
	if err != nil {
		return err
	}
	if err := warmUp(t, s); err != nil {
		return err
	}
	var r endResult
	err = profiled(s.Profile, func() (err error) {
		r, err = measureEnd(t, s, in)
		return err
	})
	if err != nil {
		return err
	}
	if err := t.check(); err != nil {
		return err
	}
	fmt.Println(r.messages, r.start, r.stop, r.allocs)
	if _, err := io.Copy(io.Discard, in); err != nil {
		return err
	}
	return p.Close()
}

func warmUp(t traffic, s spec) (err error) {
	if s.Sender {
		_, err = t.drive(s.Job.warmup())
	} else {
		_, err = t.serve()
	}
	if err != nil {
		return err
	}
	return t.check()
}

// profiled calls run, and writes its CPU profile to path unless that is empty.
func profiled(path string, run func() error) error {
	if path == "" {
		return run()
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	if err := pprof.StartCPUProfile(f); err != nil {
		return errors.Join(err, f.Close())
	}
	err = run()
	pprof.StopCPUProfile()
	return errors.Join(err, f.Close())
}

func measureEnd(t traffic, s spec, in *bufio.Reader) (r endResult, err error) {
	before := mallocs()
	fmt.Println("warm")
	if s.Sender {
		if _, err := in.ReadSlice('\n'); err != nil {
			return r, err
		}
		r.start = monotonic()
		r.messages, err = t.drive(s.Job.Duration)
		r.stop = monotonic()
	} else {
		r.messages, err = t.serve()
	}
	r.allocs = mallocs() - before
	return r, err
}

func mallocs() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.Mallocs
}

// monotonic returns nanoseconds on a clock that all processes share.
func monotonic() int64 {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts) // this clock always exists
	return ts.Nano()
}
