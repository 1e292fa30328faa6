package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

const dialTimeout = 2500 * time.Millisecond // past the second retransmission of a SYN

var errKnocked = errors.New("the peer has heard this node but has not dialled back")

// dial returns a handshake, unless it fails or is only a knock. It needs no lock.
func (p *peer) dial(ctx context.Context, t *trial, id uint64) (*handshake, error) {
	n, r, to := p.node, t.route, netip.AddrPortFrom(t.remote, wire.Port)
	dialling, cancel := context.WithTimeout(ctx, dialTimeout)
	raw, err := sock.DialTCP(dialling, r.local, to)
	if cancel(); errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, fmt.Errorf("no answer from TCP %v", to) // not wrapped: it would pass for the caller's own deadline
	} else if err != nil {
		return nil, err
	}
	t.greetingUntil.Store(int64(clock.Now() + handshakePatience))
	shake, err := n.greet(ctx, raw, true)
	switch {
	case err == nil && !shake.Linux:
		err = shake.introduce(p.addr, id)
	case err == nil && r != (route{n.addr, p.addr}):
		err = fmt.Errorf("%v is not Weft, and so has no paths", to)
	}
	if err == nil && p.weDial() {
		return shake, nil
	}
	shake.close()
	if err != nil && ctx.Err() == nil && (n.identity.Load() != nil || errors.Is(err, errPeerHasTLS)) {
		n.log.Warn("handshake failed", "to", r.remote, "cause", err)
	}
	switch back := netip.AddrPortFrom(r.local, wire.Port); {
	case err == nil:
		err = fmt.Errorf("%w; let it reach TCP %v", errKnocked, back)
	case !p.weDial() && errors.Is(err, errHungUp): // as Linux does on any knock
		err = fmt.Errorf("the peer takes connections but has not dialled back; its address must be its node's own, "+
			"and it must allow this one and reach TCP %v", back)
	}
	return nil, err
}
