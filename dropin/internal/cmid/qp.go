package cmid

import (
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

const (
	// QKey is that of the UD queue pairs and multicast groups of all identifiers.
	QKey = 0x01234567

	// MostReads is an IRD or ORD that stands for as many as can be had.
	MostReads = 0xFF

	maxRetries = 7
)

// Params are one end's terms for a connection.
type Params struct {
	PrivateData []byte
	IRD, ORD    int
	RetryCount  uint8
	RNRRetry    uint8  // for the peer's sends
	QPN         uint32 // of the program's own queue pair, if the identifier has none
}

// mirror turns a peer's offer round. The rest of its terms come later in the handshake.
func (id *ID) mirror(theirs provider.Offer) Params {
	limit := id.device.Attr().MaxReads
	return Params{
		PrivateData: theirs.PrivateData, IRD: min(theirs.ORD, limit), ORD: min(theirs.IRD, limit),
		RetryCount: maxRetries, RNRRetry: verbs.RNRRetryForever, QPN: provider.ManagedQPN,
	}
}

// setTerms checks what the program gave, which may be nil. The Read limits default to those of most.
func (id *ID) setTerms(given *Params, qp *verbs.QP, most Params) error {
	p := Params{IRD: MostReads, ORD: MostReads, RetryCount: maxRetries, RNRRetry: verbs.RNRRetryForever}
	switch {
	case given != nil:
		p = *given
	case qp == nil && !id.looksUp():
		return invalid("the identifier has no queue pair, so it needs a conn_param")
	}
	if p.IRD == MostReads || id.looksUp() {
		p.IRD = most.IRD
	}
	if p.ORD == MostReads || id.looksUp() {
		p.ORD = most.ORD
	}
	if limit := id.device.Attr().MaxReads; max(p.IRD, p.ORD) > limit {
		return invalid("responder_resources is %d and initiator_depth is %d; the limit is %d", p.IRD, p.ORD, limit)
	}
	p.ORD, p.RetryCount, p.RNRRetry = min(p.ORD, most.ORD), min(p.RetryCount, maxRetries), min(p.RNRRetry, verbs.RNRRetryForever)
	if id.state == requested { // only the dialler's counts
		p.RetryCount = most.RetryCount
	}
	if qp != nil {
		p.QPN = qp.Num()
	}
	id.terms = p
	return nil
}

func (id *ID) offer() provider.Offer {
	t := &id.terms
	return provider.Offer{
		PrivateData: t.PrivateData, IRD: t.IRD, ORD: t.ORD, RNRRetry: t.RNRRetry, SwapRNRRetry: true,
		QPN: t.QPN, QKey: QKey, Patience: answerTimeout,
	}
}

// QPAttr returns what takes a queue pair of the program's own to INIT, RTR or RTS. Accept or
// Establish then connects it, if the Params name it.
func (id *ID) QPAttr(to verbs.State) (verbs.QPAttr, verbs.AttrMask, error) {
	mu.Lock()
	defer mu.Unlock()
	switch {
	case to < verbs.StateInit || to > verbs.StateRTS:
		return verbs.QPAttr{}, 0, invalid("there are attributes for INIT, RTR and RTS, and none for %v", to)
	case !id.route.OnDevice, to > verbs.StateInit && !id.looksUp() && id.state < requested:
		return verbs.QPAttr{}, 0, id.wrongState("going to " + to.String())
	}
	attr, service := id.attr(), verbs.RC
	if attr.State = to; id.looksUp() {
		service = verbs.UD
	}
	return attr, provider.Required(service, to), nil
}

func (id *ID) attr() verbs.QPAttr {
	attr := provider.DefaultAttr(0)
	attr.QKey, attr.Dest, attr.DestQPN = QKey, id.route.Dest, provider.ManagedQPN
	attr.IRD, attr.ORD, attr.RetryCount, attr.Timeout = id.terms.IRD, id.terms.ORD, id.terms.RetryCount, id.ackTimeout
	attr.MinRNRTimer = 0 // 655 ms, which programs with few RNR retries count on
	return attr
}

// Prepare readies a new queue pair for receives, and one of UD for sends too.
func (id *ID) Prepare(qp *verbs.QP) error {
	mu.Lock()
	defer mu.Unlock()
	defer id.Owner.ShowQPState()
	switch service := qp.Config().Type; {
	case (service == verbs.UD) != id.looksUp():
		return invalid("a %v queue pair cannot be used in the %v port space", service, id.port.Space)
	case id.looksUp():
		return id.bringUp(qp)
	}
	return qp.Init()
}

func (id *ID) bringUp(qp *verbs.QP) error { return qp.BringUp(id.attr()) }

// programsQP returns the queue pair that the terms name, if it waits to be connected. Some
// programs name one only for its number, and connect theirs by hand.
func (id *ID) programsQP() *verbs.QP {
	if qp := id.Owner.FindQP(id.terms.QPN); qp != nil && qp.Attr().DestQPN == provider.ManagedQPN {
		return qp
	}
	return nil
}

func flush(qp *verbs.QP) {
	if qp != nil {
		_ = qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState) // it may have been reset or closed
	}
}

func unwrap(qp *verbs.QP) provider.QP {
	if qp == nil {
		return nil
	}
	return provider.Unwrap(qp)
}
