package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// An echoer is a party that can have many peers.
type echoer interface {
	// Echo returns the next message, from any peer, to its sender.
	Echo(buf []byte) error
}

var errOnePeer = errors.New("this contender has one peer only; leave out -idle")

// peerProcesses spares the machine a thousand Go runtimes. Each peer still has
// its own socket or queue pair, and its own address.
const peerProcesses = 10

// visit lists the sizes that a peer exchanges with a hub before it goes quiet.
// The large ones make every ring and buffer grow to its full size first.
func visit(largest int) []int {
	if largest < 8*kib {
		return []int{largest}
	}
	return []int{64, 64, 64, 64, 8 * kib, 8 * kib, largest / 4, largest, largest / 4, 64, 64}
}

// startIdlePeers returns once j.IdlePeers peers have visited each of the hubs.
func (h *harness) startIdlePeers(g *group, key string, j job, hubs []string) {
	perProcess := max(100, j.IdlePeers/peerProcesses)
	for left := j.IdlePeers; left > 0; left -= perProcess {
		s := spec{Contender: key, Job: j, Hubs: hubs}
		for range min(left, perProcess) {
			s.Hosts = append(s.Hosts, h.newHost())
		}
		g.start(childCommand("peers", s), weftEnv(j.Transport), h.allowed).readLine()
	}
}

// runPeers is the child that holds idle peers.
func runPeers(s spec) error {
	sizes := visit(s.Job.Size)
	out, in := newBuffers(1, s.Job.Size)[0], make([]byte, s.Job.Size)
	var peers []endpoint
	var seq uint64
	for _, host := range s.Hosts {
		ep, err := visitors[s.Contender](spec{Hosts: []string{host}, Sender: true})
		if err != nil {
			return err
		}
		peers = append(peers, ep)
		for _, hub := range s.Hubs {
			if err := ep.Connect(hub); err != nil {
				return err
			}
			for _, size := range sizes {
				seq++
				le.PutUint64(out, seq)
				if err := exchange(ep, out[:size], in[:size]); err != nil {
					return err
				}
			}
		}
	}
	fmt.Println("quiet")
	_, err := io.Copy(io.Discard, os.Stdin)
	for _, ep := range peers {
		err = errors.Join(err, ep.Close())
	}
	return err
}

func exchange(ep endpoint, out, in []byte) error {
	if err := ep.Send(out); err != nil {
		return err
	}
	if n, err := ep.Recv(in); err != nil || !bytes.Equal(in[:n], out) {
		return badMessage(err, in, n, le.Uint64(out))
	}
	return nil
}

// announce prints the address, and answers the shortest visit of each idle peer.
func announce(p party, idlePeers int) error {
	hub, ok := p.(echoer)
	if !ok && idlePeers > 0 {
		return errOnePeer
	}
	fmt.Println(p.Addr())
	buf := make([]byte, headerLen)
	for range idlePeers {
		if err := hub.Echo(buf); err != nil {
			return err
		}
	}
	return nil
}

// runHub is the child whose idle cost is measured. Like a server it waits in a
// read, and it forces no garbage collection. The harness kills it.
func runHub(s spec) error {
	p, err := parties[s.Contender](s)
	if err != nil {
		return err
	}
	hub, ok := p.(echoer)
	if !ok {
		return errOnePeer
	}
	buf := newBuffers(1, s.Job.Size)[0]
	fmt.Println(p.Addr())
	for {
		if err := hub.Echo(buf); err != nil {
			return err
		}
	}
}

// idleHub starts a hub, lets its peers visit and go quiet, and returns the hub's
// process id and how far its resident memory has grown.
func (h *harness) idleHub(g *group, e entry) (pid int, grownKiB float64, err error) {
	s := spec{Contender: e.contender, Job: e.job, Hosts: []string{h.newHost()}}
	hub := g.start(childCommand("hub", s), weftEnv(e.job.Transport), h.cpusFor(h.layout, false))
	addr := hub.readLine()
	before, errBefore := residentKiB(hub.pid)
	h.startIdlePeers(g, e.contender, e.job, []string{addr})
	g.sleep(h.quiet)
	after, errAfter := residentKiB(hub.pid)
	if err := g.err(); err != nil {
		return 0, 0, err
	}
	return hub.pid, after - before, errors.Join(errBefore, errAfter)
}

func gaugeIdleMemory(ctx context.Context, h *harness, e entry) (float64, error) {
	g := newGroup(ctx, e.job.setUp()+h.quiet+grace)
	defer g.kill()
	_, grown, err := h.idleHub(g, e)
	return grown / float64(e.job.IdlePeers), err
}

func gaugeIdleCPU(ctx context.Context, h *harness, e entry) (float64, error) {
	const window = 2 * time.Second
	g := newGroup(ctx, e.job.setUp()+h.quiet+window)
	defer g.kill()
	pid, _, err := h.idleHub(g, e)
	if err != nil {
		return 0, err
	}
	before, errBefore := cpuTime(pid)
	g.sleep(window)
	after, errAfter := cpuTime(pid)
	return 100 * float64(after-before) / float64(window), errors.Join(g.err(), errBefore, errAfter)
}

// residentKiB includes shared pages, such as rings, in full.
func residentKiB(pid int) (float64, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	if err != nil {
		return 0, err
	}
	return parseResident(string(text))
}

func parseResident(text string) (size float64, err error) {
	field, _ := procField(text, "Rss")
	if _, err := fmt.Sscanf(field, "%f kB", &size); err != nil {
		return 0, fmt.Errorf("no Rss in smaps_rollup: %w", err)
	}
	return size, nil
}

// cpuTime reads a process's CPU clock, as clock_getcpuclockid(3) names it. The
// ticks in /proc are too coarse for a fraction of a percent.
func cpuTime(pid int) (time.Duration, error) {
	const cpuClockSched = 2
	var ts unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|cpuClockSched), &ts)
	return time.Duration(ts.Nano()), err
}
