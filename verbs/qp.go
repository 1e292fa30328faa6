package verbs

import (
	"math/rand/v2"

	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
)

// A QPConfig describes a new queue pair. Only SendCQ is required.
type QPConfig struct {
	Type   QPType
	SendCQ *CQ
	RecvCQ *CQ  // by default SendCQ
	SRQ    *SRQ // in place of a receive queue of its own
	Cap    QPCap
}

// A QP is a queue pair: one end of a connection, or a datagram endpoint.
type QP struct {
	handle[provider.QP]
	impl   provider.QP
	pd     *PD
	config QPConfig
	psn    uint32
}

// NewQP makes a queue pair, in the RESET state.
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	if config.SendCQ == nil {
		return nil, invalid("a queue pair needs a SendCQ")
	}
	if config.RecvCQ == nil {
		config.RecvCQ = config.SendCQ
	}
	config.Cap = config.Cap.WithDefaults()
	init := provider.QPInit{Type: config.Type, SendCQ: config.SendCQ.impl, RecvCQ: config.RecvCQ.impl, Cap: config.Cap}
	if config.SRQ != nil {
		init.SRQ = config.SRQ.impl
	}
	qp := &QP{pd: pd, config: config, psn: rand.Uint32N(1 << 24)}
	impl, err := pd.impl.NewQP(init, qp)
	if err != nil {
		return nil, err
	}
	qp.handle, qp.impl = provider.Wrap(impl), impl
	return qp, nil
}

// Num returns the queue pair's number.
func (qp *QP) Num() uint32 { return qp.impl.Num() }

// PD returns the queue pair's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns what the queue pair was made with, and the defaults that it took.
func (qp *QP) Config() QPConfig { return qp.config }

// Attr returns the state and the attributes.
func (qp *QP) Attr() QPAttr { return qp.impl.Attr() }

// Link names what carries a connected queue pair's traffic, "shm" or "iwarp". Otherwise it is empty.
func (qp *QP) Link() string { return qp.impl.Link() }

// Err returns why the queue pair is in the error state, or nil if it is not.
func (qp *QP) Err() error { return qp.impl.Err() }

// Modify sets the attributes that mask selects. It follows InfiniBand's state
// machine: each transition requires some attributes and allows some others, and
// the error names those that are missing or in excess.
func (qp *QP) Modify(attr QPAttr, mask AttrMask) error { return qp.impl.Modify(attr, mask) }

// A PostError says which request of a list was refused. Those before it were
// posted, and those after it were not.
type PostError struct {
	Index int
	Err   error
}

func (e *PostError) Error() string { return e.Err.Error() }
func (e *PostError) Unwrap() error { return e.Err }

func postError(posted int, err error) error {
	if err == nil {
		return nil
	}
	return &PostError{posted, err}
}

// PostSend queues requests, which start in order and complete in order. A list
// costs less than as many calls. The error is a [*PostError].
func (qp *QP) PostSend(list ...SendWR) error {
	return postError(qp.impl.PostSend(noescape.Slice(list)))
}

// PostRecv queues buffers for incoming messages, each of which takes the oldest.
// The queue pair must have left RESET. The error is a [*PostError].
func (qp *QP) PostRecv(list ...RecvWR) error {
	return postError(qp.impl.PostRecv(noescape.Slice(list)))
}

// PostBind queues a request that binds a window to part of mr, which needs the
// [WindowBind] right. It returns the new key, which a later Send may carry at once.
// To unbind a window of type 1, mr may be nil.
func (qp *QP) PostBind(mw *MW, mr *MR, bind Bind) (rkey uint32, err error) {
	if mw == nil {
		return 0, invalid("a bind needs a window")
	}
	if mr == nil {
		return qp.impl.PostBind(mw.impl, nil, bind)
	}
	return qp.impl.PostBind(mw.impl, mr.impl, bind)
}

// AttachMulticast has a UD queue pair receive what is sent to a group, whose first byte is 0xFF.
func (qp *QP) AttachMulticast(group GID) error { return qp.impl.AttachMulticast(group) }

// DetachMulticast undoes AttachMulticast.
func (qp *QP) DetachMulticast(group GID) error { return qp.impl.DetachMulticast(group) }

// Close destroys the queue pair. Requests that are outstanding get no completion,
// and their buffers are free again; completions that are already in a CQ stay there.
// It fails with [ErrBusy] while the queue pair is
// attached to a multicast group.
func (qp *QP) Close() error { return qp.impl.Close() }
