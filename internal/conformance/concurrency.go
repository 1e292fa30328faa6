package conformance

import (
	"slices"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var concurrencyTests = []test{
	atomicsFromManyQueuePairsSumExactly, manyGoroutinesPostAndWait, bulkFlowsBothWaysAtOnce,
}

func atomicsFromManyQueuePairsSumExactly(t *rig.T) {
	const peers, each = 4, 400
	hub := t.Host()
	counter := hub.Buffer(8)
	start := host.Uint64(counter.Model())
	var seen [peers * each]atomic.Bool
	var workers []func()
	for peer := range peers {
		a := t.Host().End(verbs.QPConfig{})
		t.Connect(a, hub.End(verbs.QPConfig{}))
		result := a.Buffer(8)
		wr := counter.Request(oneSidedOps[2+peer%2], 0, result.All())
		workers = append(workers, func() {
			for done := 0; done < each; {
				wr.Operand = 1
				if wr.Op == verbs.OpCompareSwap {
					wr.Operand += wr.Compare
				}
				a.Do(wr)
				old := host.Uint64(result.Bytes())
				if wr.Op == verbs.OpFetchAdd || old == wr.Compare {
					t.Want(old-start < peers*each && !seen[old-start].Swap(true), "step %d was out of range, or taken twice", old-start)
					done++
					old++
				}
				wr.Compare = old
			}
		})
	}
	t.Together(workers...)
	counter.Expect(0, host.AppendUint64(nil, start+peers*each))
}

// Each direction has several posters on one queue pair, and several waiters on each of its two CQs.
func manyGoroutinesPostAndWait(t *rig.T) {
	a, b := t.RC()
	t.Together(slices.Concat(crowd(t, a, b), crowd(t, b, a))...)
}

func crowd(t *rig.T, from, to *rig.End) (workers []func()) {
	const goroutines, each, slot = 4, 500, 200
	const total = goroutines * each
	depth := from.QP.Config().Cap.SendWR
	src, slots := from.Buffer(total+slot), to.Buffer(depth*slot)
	for i := range depth {
		to.Recv(uint64(i), slots.Part(i*slot, slot))
	}
	places := make(chan struct{}, depth) // those taken in the send queue
	var sent, received [total]atomic.Bool
	post := func(first int) {
		for id := first; id < first+each; id++ {
			select {
			case places <- struct{}{}:
			case <-t.Context().Done():
				t.Must(t.Context().Err())
			}
			from.Post(verbs.SendWR{ID: uint64(id), Op: verbs.OpSendImm, Imm: uint32(id), SGL: src.Part(id, id%slot)})
		}
	}
	reap := func() {
		for range each {
			wc := t.Next(from.SendCQ)
			t.Want(wc.Err == nil && wc.ID < total && !sent[wc.ID].Swap(true), "bad or repeated completion %+v", wc)
			<-places
		}
	}
	receive := func() {
		var next [goroutines]uint32
		for range each {
			wc := t.Next(to.RecvCQ)
			t.Want(wc.Err == nil && wc.Imm < total && !received[wc.Imm].Swap(true), "bad or repeated receive %+v", wc)
			t.Want(wc.Imm >= next[wc.Imm/each], "message %d came after a later one of its goroutine", wc.Imm)
			next[wc.Imm/each] = wc.Imm
			sgl := slots.Part(int(wc.ID)*slot, slot)
			t.Want(slices.Equal(sgl[0].Buf[:wc.Len], src.Model()[wc.Imm:][:wc.Imm%slot]), "message %d has the wrong bytes", wc.Imm)
			to.Recv(wc.ID, sgl)
		}
	}
	for i := range goroutines {
		workers = append(workers, func() { post(i * each) }, reap, receive)
	}
	return workers
}

// Each end posts far more than a link can hold before either takes a completion.
func bulkFlowsBothWaysAtOnce(t *rig.T) {
	const count, size = 24, 2 * mib
	for _, ops := range [][]verbs.Opcode{{verbs.OpSend}, {verbs.OpRead}, {verbs.OpRead, verbs.OpWrite, verbs.OpSend}} {
		a, b := t.RC()
		var checks []func()
		for _, way := range [][2]*rig.End{{a, b}, {b, a}} {
			from, to := way[0], way[1]
			src, pushed, pulled, remote := from.Buffer(size), to.Buffer(size), from.Buffer(size), to.Buffer(size)
			for i := range count {
				switch op := ops[i%len(ops)]; op {
				case verbs.OpRead:
					from.Post(remote.Request(op, 0, pulled.All()))
				case verbs.OpSend:
					to.Recv(0, pushed.All())
					fallthrough
				default:
					from.Post(pushed.Request(op, 0, src.All()))
				}
			}
			checks = append(checks, func() {
				for range count {
					from.Sent(0)
				}
				if slices.Contains(ops, verbs.OpSend) {
					pushed.Expect(0, src.Model())
				}
				if slices.Contains(ops, verbs.OpRead) {
					pulled.Expect(0, remote.Model())
				}
			})
		}
		t.Together(checks...)
	}
}
