package iwarp

import (
	"time"

	"github.com/weft-rdma/weft/internal/provider/link"
)

// Linux's siw sends its MPA reply before it starts to watch the socket. What
// arrives in between lies unread until more does, and a program that waits for
// the answer to its first message hangs. So until such a peer has been heard, it
// is sent an empty Write after each of these pauses.
var nudgePauses = [...]time.Duration{20 * time.Millisecond, 200 * time.Millisecond, 2 * time.Second}

// An empty Write's key means nothing, but some adapters treat 0 specially.
const emptyWriteKey = 1

func (l *Link) nudgeAfter(pauses []time.Duration) {
	if len(pauses) == 0 {
		return
	}
	time.AfterFunc(pauses[0], func() {
		l.Begin()
		defer l.End()
		o := &l.out
		if o.peerSpoke || !l.admitUnbidden() {
			return
		}
		if !o.encoder.midRequest { // or else more is on its way
			l.stage(&link.Packet{Op: link.Write, Flags: link.First, RKey: emptyWriteKey}, 0, true)
			l.Commit()
		}
		l.nudgeAfter(pauses[1:])
	})
}
