package iwarp

import (
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/internal/wire/ddp"
	"github.com/weft-rdma/weft/internal/wire/mpa"
)

// A Link is one TCP connection, which serves one queue pair. While idle it has
// no buffer, no goroutine and no running timer.
//
// A packet goes through these stages:
//
//	send.go     Reserve finds room in the output buffer
//	encode.go   and puts headers around it
//	flush.go    the buffer gets its CRCs and is written, at once or a little later
//	receive.go  Drain reads, and checks the CRC
//	decode.go   the headers are checked, and become a packet for the owner
type Link struct {
	engine *link.Engine
	owner  link.Owner
	tcp    *sock.TCP
	source *link.Source
	traits link.Traits

	onWritable func() // writable, made once

	started atomic.Bool
	heard   atomic.Bool // something has arrived since the last batch
	due     atomic.Bool // catchUp has work

	in input // guarded by the source's lock

	mu  spin.Mutex // held from Begin to End
	out output
}

var _ link.Link = (*Link)(nil)

// NewLink takes the connection over, even if it fails. Nothing is received until
// [Link.Start]. rfc7306 says that a peer that is not native has atomics and immediate data.
func (c *Conn) NewLink(engine *link.Engine, owner link.Owner, rfc7306 bool) (*Link, error) {
	tcp, err := sock.DetachTCP(c.tcp)
	if err != nil {
		return nil, err
	}
	l := &Link{engine: engine, owner: owner, tcp: tcp, traits: link.Traits{Name: "iwarp", Native: c.Native, RFC7306: rfc7306}}
	l.out.maxPayload = (mpa.MaxULPDU - ddp.UntaggedLen) &^ (cacheLine - 1)
	l.out.watchdog.patience = maxSilence
	l.out.encoder.native, l.in.decoder.native = c.Native, c.Native
	if !c.Native {
		mss, err := tcp.MSS()
		if err != nil {
			tcp.Close()
			return nil, err
		}
		l.out.maxPayload = (mpa.ULPDULimit(mss) - ddp.UntaggedLen) &^ 3
		l.out.gated, l.in.decoder.signal = c.responder, c.signal
	}
	l.source = engine.NewSource((*receiver)(l), true)
	l.onWritable = l.writable
	if c.linux {
		l.nudgeAfter(nudgePauses[:])
	}
	return l, nil
}

// Start begins to receive. The caller holds no lock.
func (l *Link) Start() {
	l.started.Store(true)
	l.source.Serve()
}

// Traits implements [link.Link].
func (l *Link) Traits() link.Traits { return l.traits }

// Source implements [link.Link].
func (l *Link) Source() *link.Source { return l.source }

func (l *Link) String() string { return l.tcp.Remote.String() }
