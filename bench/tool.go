package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// This file has what the tools with a measuring loop of their own have in common.

func (j job) checkForTool(tool string) error {
	if j.Work == batch || j.Senders > 1 || j.IdlePeers > 0 || j.Layout == crowded || j.Layout == oneCPU {
		return fmt.Errorf("%s does only latency and rate, for one pair on two CPUs", tool)
	}
	return nil
}

// fromRate turns one-way messages (or Reads, or atomics) per second into a
// sample, and the seconds that an iteration of the tool takes.
func (j job) fromRate(perSecond float64) (s sample, iteration float64) {
	switch {
	case j.isPingPong():
		return sample{figure: 1 / perSecond}, 2 / perSecond
	case j.Work == latency:
		return sample{figure: 1 / perSecond}, 1 / perSecond
	}
	return sample{figure: perSecond}, 1 / perSecond
}

// paces holds the seconds that an iteration of each job took when it last ran.
type paces map[job]float64

// run turns the job's duration into the count that a tool wants, starting from
// first. A run that comes out much too short only calibrates the next.
func (p paces) run(j job, first int, tool func(n int) (s sample, iteration float64, err error)) (sample, error) {
	for range 5 {
		n := first
		if known, ok := p[j]; ok {
			n = max(10, int(j.Duration.Seconds()/known))
		}
		s, iteration, err := tool(n)
		if err != nil {
			return sample{}, err
		}
		p[j] = iteration
		if float64(n)*iteration >= j.Duration.Seconds()/2 {
			return s, nil
		}
	}
	return sample{}, errors.New("its speed keeps changing; is something else running?")
}

// awaitListener is for a client that does not retry, whose server would take a trial connection for it.
func (g *group) awaitListener(port int) {
	for g.err() == nil && !listening(port) {
		g.sleep(5 * time.Millisecond)
	}
}

// freePort binds as the tools will, since a port may be free on one loopback
// address and linger on another. It does not listen.
func freePort() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, &unix.SockaddrInet4{}); err != nil {
		return 0, err
	}
	addr, err := unix.Getsockname(fd)
	if err != nil {
		return 0, err
	}
	return addr.(*unix.SockaddrInet4).Port, nil
}

func listening(port int) bool {
	f, err := os.Open("/proc/net/tcp")
	if err != nil {
		return false
	}
	defer f.Close()
	want := fmt.Sprintf(":%04X 00000000:0000 0A", port) // no remote address, state LISTEN
	for lines := bufio.NewScanner(f); lines.Scan(); {
		if strings.Contains(lines.Text(), want) {
			return true
		}
	}
	return false
}
