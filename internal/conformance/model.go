package conformance

import (
	"slices"

	"pgregory.net/rapid"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

const (
	modelRequests = 24
	modelMessage  = 100_000 // the longest
	modelRegion   = 128 * kib
)

// A model draws a sequence of requests, and plays each at once on the buffers' models.
// They overlap freely in the remote region, so any reordering shows.
type model struct {
	draw                 *rapid.T
	source, sink, remote *rig.Buffer
	sinkUsed             int
	unfenced             bool // a Read may still be under way

	requests []verbs.SendWR
	receives []verbs.RecvWR
}

// A failure prints its seed, which -rapid.seed replays.
func randomRequestsMatchAModel(t *rig.T) {
	rapid.Check(t.Testing(), func(draw *rapid.T) {
		t := rig.New(draw, t.Target)
		a, b := t.RC()
		count := rapid.IntRange(1, modelRequests).Draw(draw, "requests")
		m := &model{draw: draw, source: a.Buffer(modelRegion), sink: a.Buffer(count * modelMessage), remote: b.Buffer(modelRegion)}
		for range count {
			m.add()
		}
		m.requests[len(m.requests)-1].Flags &^= verbs.Unsignalled
		m.run(t, a, b)
	})
}

func (m *model) upTo(most int, label string) int { return rapid.IntRange(0, most).Draw(m.draw, label) }

// split cuts a list of one buffer into as many as three.
func (m *model) split(sgl []verbs.SGE) []verbs.SGE {
	for range m.upTo(2, "cuts") {
		last := &sgl[len(sgl)-1]
		at := m.upTo(len(last.Buf), "cut")
		rest := verbs.SGE{Buf: last.Buf[at:], LKey: last.LKey}
		last.Buf = last.Buf[:at]
		sgl = append(sgl, rest)
	}
	return sgl
}

// fetch returns an unused part of the sink, which is to get data.
func (m *model) fetch(data []byte) []verbs.SGE {
	sgl := m.sink.Part(m.sinkUsed, len(data))
	m.sinkUsed += copy(m.sink.Model()[m.sinkUsed:], data)
	return sgl
}

func (m *model) add() {
	op := rapid.SampledFrom(slices.Concat(dataOps, oneSidedOps)).Draw(m.draw, "op")
	size := rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(0, modelMessage), rapid.IntRange(32*kib-64, 32*kib+64)).Draw(m.draw, "size")
	at := 8 * m.upTo((modelRegion-modelMessage)/8, "word")
	wr := m.remote.Request(op, at, nil)
	wr.ID, wr.Imm = uint64(len(m.requests)), rapid.Uint32().Draw(m.draw, "immediate")
	wr.Flags = rapid.SampledFrom([]verbs.SendFlags{0, verbs.Unsignalled, verbs.Fence}).Draw(m.draw, "flags")
	if m.unfenced && op != verbs.OpRead {
		wr.Flags |= verbs.Fence // or the earlier request may see this one's effect
	}
	m.unfenced = m.unfenced && wr.Flags&verbs.Fence == 0 || op == verbs.OpRead

	target := m.remote.Model()[at:]
	switch op {
	case verbs.OpRead:
		wr.SGL = m.split(m.fetch(target[:size]))
	case verbs.OpFetchAdd, verbs.OpCompareSwap:
		old := host.Uint64(target)
		wr.SGL, wr.Compare, wr.Operand = m.fetch(target[:8]), old+uint64(m.upTo(1, "miss")), rapid.Uint64().Draw(m.draw, "operand")
		if op == verbs.OpFetchAdd {
			host.PutUint64(target, old+wr.Operand)
		} else if wr.Compare == old {
			host.PutUint64(target, wr.Operand)
		}
	default:
		wr.SGL = m.split(m.source.Part(m.upTo(modelRegion-size, "source"), size))
		if size <= 64 && m.upTo(1, "inline") == 1 {
			wr.Flags |= verbs.Inline
		}
		copy(target, gather(wr.SGL))
	}
	if takesReceive(op) {
		m.receives = append(m.receives, verbs.RecvWR{ID: wr.ID, SGL: m.split(m.remote.Part(at, modelMessage))})
	}
	m.requests = append(m.requests, wr)
}

func (m *model) run(t *rig.T, a, b *rig.End) {
	early := m.upTo(len(m.receives), "receives posted in time")
	t.Must(b.QP.PostRecv(m.receives[:early]...))
	for list := range slices.Chunk(m.requests, 1+m.upTo(modelRequests, "list length")) {
		a.Post(list...)
	}
	for i, receive := range m.receives {
		if i >= early {
			b.Recv(receive.ID, receive.SGL)
		}
		wr := m.requests[receive.ID]
		wantReceive(t, b.Received(wr.ID), wr, len(gather(wr.SGL)))
	}
	for _, wr := range m.requests {
		if wr.Flags&verbs.Unsignalled == 0 {
			wc := a.Sent(wr.ID)
			t.Want(wc.Op == wr.Op, "a %v completed as %+v", wr.Op, wc)
		}
	}
	m.source.Check()
	m.sink.Check()
	m.remote.Check()
}
