package iwarp

import (
	"io"
	"os"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/provider/link"
)

// linger is how long a peer has to take the last bytes, and then again to close its side.
const linger = 2 * time.Second

// Detach implements [link.Link]. It ends the connection.
func (l *Link) Detach(link.Owner) {
	l.mu.Lock()
	defer l.mu.Unlock()
	o := &l.out
	if o.closing {
		return
	}
	l.write()
	l.setStalled(false)
	o.muted, o.closing = true, true
	l.due.Store(false)
	if o.watchdog.timer != nil {
		o.watchdog.timer.Stop()
	}
	unsent := o.buf
	o.buf = buffer{}
	l.engine.Running.Go(func() { l.windUp(unsent) })
}

// windUp sends the rest and waits for the peer to close. Closing with input
// unread would reset the connection, and the peer could lose our last words.
func (l *Link) windUp(unsent buffer) {
	l.source.Close()
	l.engine.Readable.Ignore(l.tcp.FD())
	l.in.buf.release()

	file := os.NewFile(uintptr(l.tcp.FD()), "iwarp") // back in the netpoller
	defer file.Close()
	if file.SetDeadline(time.Now().Add(linger)) != nil { // the netpoller refused it
		unsent.release()
		return
	}
	// Reading goes on meanwhile, since the peer may be in the same position.
	var writing sync.WaitGroup
	writing.Go(func() {
		defer unsent.release()
		if unsent.len() > 0 {
			if _, err := file.Write(unsent.bytes()); err != nil {
				return
			}
			_ = file.SetDeadline(time.Now().Add(linger)) // worked a moment ago
		}
		l.tcp.CloseWrite()
	})
	_, _ = io.Copy(io.Discard, file) // any end will do
	writing.Wait()
}
