package settings

import (
	"errors"
	"io"
	"os"
	"syscall"

	"github.com/weft-rdma/weft/internal/hosted"
)

// Stderr is where log lines go. In a C program a closed pipe there is only an error.
var Stderr io.Writer = stderr{}

type stderr struct{}

// Write avoids os.Stderr in a C program, since that ends the process at EPIPE. It also
// leaves the caller's thread, which would get the kernel's SIGPIPE: Go's own block it.
func (stderr) Write(p []byte) (n int, err error) {
	if !hosted.Active() {
		return os.Stderr.Write(p)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		for n < len(p) && (err == nil || errors.Is(err, syscall.EINTR)) {
			var written int
			written, err = syscall.Write(syscall.Stderr, p[n:])
			n += max(written, 0)
		}
	}()
	<-done
	return n, err
}
