package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

//go:embed dropin/pair.sh
var guestPairScript string

// A guestDevice is an RDMA device in the lab's guest, with the address that leads to it.
type guestDevice struct{ title, name, addr string }

var (
	siw       = guestDevice{"siw", "siw0", "192.0.2.2"}
	rxe       = guestDevice{"rxe", "rxe1", "198.51.100.2"}
	guestWeft = guestDevice{"Weft", "weft0", siw.addr}
)

// guestDropIn is in the guest's memory, since the host's files are slow to load from there.
const guestDropIn = "/run/dropin"

// A guest is the lab's emulated machine. It boots once, for all the rows that need it.
type guest struct {
	h      *harness
	script string // linux-peer
	env    []string
	port   int // the last one used
}

func (h *harness) bootGuest(ctx context.Context) (*guest, error) {
	if h.guest != nil {
		return h.guest, nil
	}
	if os.Geteuid() != 0 {
		return nil, errors.New("the lab's guest needs root; see test/interop/lab/README.md")
	}
	source, err := sourceDir(ctx)
	if err != nil {
		return nil, err
	}
	h.guest = &guest{
		h: h, script: filepath.Join(source, "test/interop/lab/linux-peer"), port: 18515,
		env: []string{fmt.Sprintf("WEFT_PEER=bench-%d", os.Getpid()), "WEFT_PEER_CPUS=2"},
	}
	if err := h.guest.control(ctx, "up"); err != nil {
		return nil, err
	}
	return h.guest, h.guest.control(ctx, "guest", "peer siw eth0 && peer rxe eth1")
}

// control runs linux-peer for something that is not measured.
func (g *guest) control(ctx context.Context, args ...string) error {
	cmd := exec.CommandContext(ctx, g.script, args...)
	cmd.Env = append(os.Environ(), g.env...)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("linux-peer %s: %w", args[0], err)
	}
	return nil
}

func (g *guest) powerOff() error {
	if g == nil {
		return nil
	}
	return g.control(context.Background(), "down")
}

// pairOn runs perftest on a device, behind prefix. Every device gets -R, since siw connects in no other way.
func (g *guest) pairOn(device guestDevice, prefix ...string) perftestPair {
	return func(ctx context.Context, j job, argv []string) (string, error) {
		argv = slices.Concat(prefix, argv, []string{"-R", "-d", device.name})
		for retries := 4; ; retries-- {
			out, err := g.runPair(ctx, j, device.addr, argv)
			if err == nil || retries == 0 || !device.excuses(err) {
				return out, err
			}
			reason, _, _ := strings.Cut(err.Error(), "\n")
			logf("note: repeating a run on %s: %s", device.name, reason)
		}
	}
}

// excuses reports whether a failure says nothing about Weft. With -R the client dials a second
// connection without waiting for the server to listen again, and a run on siw now and then hangs.
func (d guestDevice) excuses(err error) bool {
	return strings.Contains(err.Error(), "Failed to connect RDMA CM events") || (d != guestWeft && errors.Is(err, errHung))
}

func (g *guest) runPair(ctx context.Context, j job, addr string, argv []string) (string, error) {
	g.port++
	cpus := []string{"1", "0"}
	if j.Layout == unpinned {
		cpus = []string{"0,1", "0,1"}
	}
	argv = slices.Concat(
		[]string{g.script, "guest", "env"}, weftEnv(j.Transport),
		[]string{"bash", "-c", guestPairScript, "pair.sh", addr, strconv.Itoa(g.port)}, cpus, argv,
	)
	return runTool(ctx, j.Duration, argv, g.env, g.h.allowed)
}

func findInGuest(device guestDevice) finder {
	return func(ctx context.Context, h *harness) ([]contender, error) {
		g, err := h.bootGuest(ctx)
		if err != nil {
			return nil, err
		}
		return perftestContender(device.title, false, g.pairOn(device)), nil
	}
}

func findGuestWeft(ctx context.Context, h *harness) ([]contender, error) {
	dir, err := h.dropInDir(ctx)
	if err != nil {
		return nil, err
	}
	g, err := h.bootGuest(ctx)
	if err != nil {
		return nil, err
	}
	const install = `mkdir "$2" && cd "$1" && cp -a --parents bin/weft lib/weft "$2"`
	if err := g.control(ctx, "guest", "sh", "-c", install, "install", dir, guestDropIn); err != nil {
		return nil, err
	}
	return perftestContender(guestWeft.title, true, g.pairOn(guestWeft, weftRun(guestDropIn)...)), nil
}
