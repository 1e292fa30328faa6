//go:build interop

package interop

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	_ "github.com/weft-rdma/weft/internal/cli" // so that a change to the command invalidates cached results
	"github.com/weft-rdma/weft/test/interop/lab"
)

const (
	fileSize = 1 << 30
	stride   = 8 << 20 // bytes between one fault and the next
)

// fileData returns the file's contents, the same on every call.
func fileData() io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{'w', 'e', 'f', 't'}), fileSize)
}

func TestFileSurvivesResetsAndOutage(t *testing.T) {
	const resets, outage = 100, 5 * time.Second
	weft := lab.Build(t, "cmd/weft")
	file := writeFile(t)

	eachRoute(t, func(t *testing.T, r route) {
		r.from.Throttle(t, 500)
		dst := netip.AddrPortFrom(r.toIP, 4000).String()
		output, stdout, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = output.Close() }()
		recvCmd := r.to.Command(t.Context(), weft, "recv", dst)
		recvCmd.Stdout = stdout
		recv := lab.Start(t, recvCmd)
		_ = stdout.Close() // recv has its own copy
		send := lab.Start(t, r.from.Command(t.Context(), weft, "send", "--from", r.fromIP.String(), dst, file))

		// The checker reads on during a fault, but by one stride at most, so
		// the transfer cannot end before the faults have.
		progress, verdict := make(chan struct{}), make(chan error, 1)
		go func() {
			defer close(progress)
			verdict <- checkFile(output, func() {
				select {
				case progress <- struct{}{}:
				case <-t.Context().Done():
				}
			})
		}()

		client, server := connection(r.fromIP, r.toIP)
		ends := []*lab.Host{r.from, r.to}
		done, inFlight := 0, 0
		for range progress {
			if done == resets {
				continue
			}
			end := ends[done%len(ends)]
			var hit []lab.TCPConn
			lab.Await(t, "a connection in use that `ss --kill` can reset", func() bool {
				if busy(end.TCPConns(t, client, server), stride/8) {
					hit = end.ResetTCP(t, client, server)
				}
				return busy(hit, stride/8)
			})
			if unacked(hit) {
				inFlight++
			}
			if done++; done == resets/2 {
				r.from.SetLink(t, false)
				time.Sleep(outage)
				r.from.SetLink(t, true)
			}
		}
		if err := <-verdict; err != nil {
			t.Fatalf("after %d resets: %v", done, err)
		}
		send.Wait(t)
		recv.Wait(t)
		t.Logf("%d resets, %d of them at an end with unacknowledged data", done, inFlight)
		if done != resets || inFlight == 0 {
			t.Errorf("want %d resets, some with data in flight", resets)
		}
	})
}

func writeFile(t *testing.T) string {
	t.Helper()
	f, err := os.Create(filepath.Join(t.TempDir(), "data"))
	if err != nil {
		t.Fatal(err)
	}
	_, err = io.Copy(f, fileData())
	if err := errors.Join(err, f.Close()); err != nil {
		t.Fatal(err)
	}
	return f.Name()
}

// checkFile compares output with the file, and calls progress after each stride.
func checkFile(output *os.File, progress func()) error {
	data := fileData()
	got, want := make([]byte, stride), make([]byte, stride)
	read := func() (int, error) {
		if err := output.SetReadDeadline(time.Now().Add(lab.Patience)); err != nil {
			return 0, err
		}
		return io.ReadFull(output, got)
	}
	for offset := 0; offset < fileSize; offset += stride {
		if n, err := read(); err != nil {
			return fmt.Errorf("the output stopped after %d bytes: %w", offset+n, err)
		}
		if _, err := io.ReadFull(data, want); err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return fmt.Errorf("the output differs from the file between bytes %d and %d", offset, offset+stride)
		}
		progress()
	}
	switch n, err := read(); {
	case n > 0:
		return errors.New("the output is longer than the file")
	case !errors.Is(err, io.EOF):
		return fmt.Errorf("the output did not end with the file: %w", err)
	}
	return nil
}
