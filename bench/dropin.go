package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// sourceDir returns the top of Weft's source tree.
func sourceDir(ctx context.Context) (string, error) {
	out, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/weft-rdma/weft").Output()
	if err != nil {
		return "", fmt.Errorf("cannot find Weft's source; run the benchmarks as go run -C bench . from the top of it: %w", err)
	}
	return strings.TrimSpace(string(out)), nil
}

// dropInDir returns the directory with the drop-in's bin and lib, which it builds unless -dropin names one.
func (h *harness) dropInDir(ctx context.Context) (string, error) {
	if h.dropIn == "" {
		source, err := sourceDir(ctx)
		if err != nil {
			return "", err
		}
		dir := filepath.Join(h.tmp, "dropin")
		logf("note: building the drop-in; -dropin names a built one")
		if out, err := exec.CommandContext(ctx, "make", "-C", source, "OUT="+dir).CombinedOutput(); err != nil {
			return "", fmt.Errorf("cannot build the drop-in (apt install make gcc libibverbs-dev librdmacm-dev): %w\n%s", err, out)
		}
		h.dropIn = dir
	}
	dir, err := filepath.Abs(h.dropIn)
	if err != nil {
		return "", err
	}
	if _, err := exec.LookPath(weftRun(dir)[0]); err != nil {
		return "", fmt.Errorf("-dropin: %w; give the DIR of make OUT=DIR, as an absolute path", err)
	}
	return dir, nil
}

// weftRun is what goes before a command line to run it on the drop-in in dir.
func weftRun(dir string) []string {
	return []string{filepath.Join(dir, "bin", "weft"), "run", "--stats"}
}

// needPrograms says what to install unless the programs are on PATH.
func needPrograms(packages string, programs ...string) error {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("%s is not on PATH; install it (apt install %s)", program, packages)
		}
	}
	return nil
}

var statsLine = regexp.MustCompile(`(?m)^weft: processes=.* bytes_sent=(\d+) bytes_received=(\d+)\b`)

// checkCarried fails unless the last line of weft run --stats in out accounts for
// so many bytes. A program that found another way would be measuring something else.
func checkCarried(out string, bytes int) error {
	lines := statsLine.FindAllStringSubmatch(out, -1)
	if lines == nil {
		return fmt.Errorf("weft run printed no statistics:\n%s", out)
	}
	var carried float64
	for _, digits := range lines[len(lines)-1][1:] {
		v, err := strconv.ParseFloat(digits, 64)
		if err != nil {
			return err
		}
		carried += v
	}
	if carried < float64(bytes) {
		return fmt.Errorf("only %.0f of the run's %d bytes went through Weft:\n%s", carried, bytes, out)
	}
	return nil
}
