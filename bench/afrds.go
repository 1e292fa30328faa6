package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed dropin/afrds.c
var afrdsSource string

func afrdsRows() []row {
	var rows []row
	for _, l := range []load{smallLatency, smallRate, medium} {
		rows = append(rows, row{
			id: "dropin/afrds/" + l.id, table: "Drop-in: AF_RDS from C against package rds, " + forInformation, title: l.title,
			weft:  entry{contender: "afrds", job: l.job(shm)},
			peers: []entry{{contender: "weft", job: l.job(shm), as: "Weft, from Go"}},
		})
	}
	return rows
}

// findAFRDS is a C program written for the kernel's RDS, under weft run.
func findAFRDS(ctx context.Context, h *harness) ([]contender, error) {
	path := filepath.Join(h.tmp, "afrds")
	cc := exec.CommandContext(ctx, "cc", "-O2", "-o", path, "-x", "c", "-")
	cc.Stdin = strings.NewReader(afrdsSource)
	if out, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("cannot build dropin/afrds.c (apt install gcc): %w\n%s", err, out)
	}
	dir, err := h.dropInDir(ctx)
	if err != nil {
		return nil, err
	}
	return []contender{{"Weft, from C", func(ctx context.Context, j job) (sample, error) {
		if err := j.checkForTool("afrds"); err != nil {
			return sample{}, err
		}
		if j.Transport != shm {
			return sample{}, errors.New("afrds uses one address, and so shared memory; use -transport shm")
		}
		return h.runAFRDS(ctx, j, append(weftRun(dir), path, string(j.Work), fmt.Sprint(j.Size)))
	}}}, nil
}

func (h *harness) runAFRDS(ctx context.Context, j job, argv []string) (sample, error) {
	g := newGroup(ctx, j.Duration)
	defer g.kill()
	server := g.startTool(argv, nil, h.cpusFor(j.Layout, false))
	argv = slices.Concat(argv, []string{server.readLine(), fmt.Sprint(j.warmup().Nanoseconds()), fmt.Sprint(j.Duration.Nanoseconds())})
	out := g.startTool(argv, nil, h.cpusFor(j.Layout, true)).readAll()
	if err := g.finish(); err != nil {
		return sample{}, fmt.Errorf("%w\n%s%s", err, out, server.readAll())
	}
	r, err := parseCalls(out)
	if err != nil {
		return sample{}, err
	}
	s, _ := j.fromRate(float64(r.messages) * 1e9 / float64(r.nanoseconds))
	return s, checkCarried(out, r.messages*j.Size)
}
