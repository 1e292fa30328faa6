package sock

import (
	"errors"
	"net"
	"time"
)

// Serve passes each connection to handle, until accept fails with
// net.ErrClosed. It outlasts a shortage of descriptors.
func Serve[Conn any](accept func() (Conn, error), handle func(Conn)) {
	for {
		switch c, err := accept(); {
		case err == nil:
			handle(c)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(20 * time.Millisecond)
		}
	}
}
