package verbs

import (
	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
)

// An SRQ is a receive queue that many queue pairs share.
type SRQ struct {
	handle[provider.SRQ]
	impl provider.SRQ
}

// NewSRQ makes a shared receive queue, whose buffers lie in regions of this domain.
func (pd *PD) NewSRQ(attr SRQAttr) (*SRQ, error) {
	srq := new(SRQ)
	var err error
	if srq.impl, err = pd.impl.NewSRQ(attr, srq); err != nil {
		return nil, err
	}
	srq.handle = provider.Wrap(srq.impl)
	return srq, nil
}

// PostRecv is as for a [QP].
func (srq *SRQ) PostRecv(list ...RecvWR) error {
	return postError(srq.impl.PostRecv(noescape.Slice(list)))
}

// Attr returns the size, and the limit, which is 0 once its event has been raised.
func (srq *SRQ) Attr() SRQAttr { return srq.impl.Attr() }

// SetLimit asks for one [EventSRQLimit], when a message leaves fewer than limit receives.
func (srq *SRQ) SetLimit(limit int) error { return srq.impl.SetLimit(limit) }

// Resize changes how many receives the SRQ holds. It keeps those that are posted, and
// refuses a size below their number or below the limit.
func (srq *SRQ) Resize(size int) error { return srq.impl.Resize(size) }

// Close fails with [ErrBusy] while a queue pair uses the SRQ.
func (srq *SRQ) Close() error { return srq.impl.Close() }
