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

	"golang.org/x/sys/unix"
)

// childArg, as the first argument, makes this program one of its own children.
const childArg = "child"

// roles are the things a child can be, by the name that follows childArg.
var roles = map[string]func(spec) error{
	"end":   runEnd,
	"hub":   runHub,
	"peers": runPeers,
}

// A spec tells a child what to do.
type spec struct {
	Contender string // a key of openers
	Job       job
	Hosts     []string // loopback addresses to bind: one, except for idle peers
	Hubs      []string // the addresses that idle peers visit
	Sender    bool
	Profile   string // file for a CPU profile, or empty
}

// An opener makes an endpoint on a loopback address.
type opener func(host string, sender bool) (endpoint, error)

func runChild(role, encoded string) error {
	var s spec
	if err := json.Unmarshal([]byte(encoded), &s); err != nil {
		return err
	}
	run, ok := roles[role]
	if !ok {
		return fmt.Errorf("unknown role %q", role)
	}
	if s.Profile == "" {
		return run(s)
	}
	f, err := os.Create(s.Profile)
	if err != nil {
		return err
	}
	if err := pprof.StartCPUProfile(f); err != nil {
		return errors.Join(err, f.Close())
	}
	err = run(s)
	pprof.StopCPUProfile()
	return errors.Join(err, f.Close())
}

// runEnd is one end of a pair. It follows the dialogue described in pair.go.
func runEnd(s spec) error {
	ep, err := openers[s.Contender](s.Hosts[0], s.Sender)
	if err != nil {
		return err
	}
	if err := announce(ep, s.Job.IdlePeers); err != nil {
		return err
	}
	in := bufio.NewReader(os.Stdin)
	var peer string
	if _, err := fmt.Fscanln(in, &peer); err != nil {
		return err
	}
	if err := ep.Connect(peer); err != nil {
		return err
	}
	l, err := newLoop(ep, s.Job)
	if err != nil {
		return err
	}
	r, err := measureEnd(l, s.Sender, in)
	if err != nil {
		return err
	}
	fmt.Println(r.messages, r.start, r.stop, r.allocs)
	if _, err := io.Copy(io.Discard, in); err != nil {
		return err
	}
	return ep.Close()
}

func measureEnd(l *loop, sender bool, in *bufio.Reader) (r endResult, err error) {
	if sender {
		_, err = l.drive(l.job.warmup())
	} else {
		_, err = l.serve()
	}
	if err != nil {
		return r, err
	}
	before := mallocs()
	fmt.Println("warm")
	if sender {
		if _, err := in.ReadSlice('\n'); err != nil {
			return r, err
		}
		r.start = monotonic()
		r.messages, err = l.drive(l.job.Duration)
		r.stop = monotonic()
	} else {
		r.messages, err = l.serve()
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
