package inspect

import (
	"crypto/rand"
	"errors"
	"net"
	"os"
	"slices"
	"testing"
)

func TestCollectNamesASilentProcessAndShowsTheRest(t *testing.T) {
	stop, err := Serve(func(p *Process) { p.Command = "healthy" })
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	// It never accepts, as if stopped, and its name sorts first.
	silent, err := net.Listen("unix", namePrefix+"0"+rand.Text())
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()

	processes, err := Collect(t.Context())
	if !slices.ContainsFunc(processes, func(p Process) bool { return p.PID == os.Getpid() && p.Command == "healthy" }) {
		t.Errorf("this process is not among %v", processes)
	}
	unanswered, _ := errors.AsType[UnansweredError](err)
	if !slices.ContainsFunc(unanswered, func(u Unanswered) bool { return u.PID == os.Getpid() }) {
		t.Errorf("got %v, want process %d named", err, os.Getpid())
	}
}
