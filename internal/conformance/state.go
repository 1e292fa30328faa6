package conformance

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var stateTests = []test{
	transitionsTakeExactlyTheirAttributes, onlyLegalTransitionsAreMade, badAttributeValuesChangeNothing,
	postingNeedsTheRightState, theFirstMessageInRTRRaisesAnEvent, aDrainedSendQueueHoldsRequests, resetMakesAQueuePairNew,
	everyAdvertisedAddressConnects, theQueuePairsOwnRightsApply,
}

const (
	portAttrs = verbs.AttrPort | verbs.AttrPKeyIndex
	pathAttrs = verbs.AttrDest | verbs.AttrDestQPN | verbs.AttrMTU | verbs.AttrRecvPSN
)

// steps holds the attributes of the transitions to INIT, RTR and RTS: those that
// ibv_modify_qp(3) requires, and those that are optional.
var steps = map[verbs.QPType][3]struct{ required, optional verbs.AttrMask }{
	verbs.RC: {
		{portAttrs | verbs.AttrAccess, 0},
		{pathAttrs | verbs.AttrIRD | verbs.AttrMinRNRTimer, verbs.AttrAccess | verbs.AttrPKeyIndex},
		{verbs.AttrSendPSN | verbs.AttrORD | verbs.AttrRetryCount | verbs.AttrRNRRetry | verbs.AttrTimeout, verbs.AttrAccess | verbs.AttrMinRNRTimer},
	},
	verbs.UC: {{portAttrs | verbs.AttrAccess, 0}, {pathAttrs, verbs.AttrAccess | verbs.AttrPKeyIndex}, {verbs.AttrSendPSN, verbs.AttrAccess}},
	verbs.UD: {{portAttrs | verbs.AttrQKey, 0}, {0, verbs.AttrPKeyIndex | verbs.AttrQKey}, {verbs.AttrSendPSN, verbs.AttrQKey}},
}

func onEachType(t *rig.T, test func(*rig.T, verbs.QPConfig)) {
	for _, kind := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
		t.Run(kind.String(), func(t *rig.T) { test(t, verbs.QPConfig{Type: kind}) })
	}
}

// move tries one transition toward peer, with the attributes that it requires.
func move(e, peer *rig.End, to verbs.State, tune ...rig.Tuning) error {
	attr, mask := e.AttrFor(peer.QP.Endpoint(), tune...), verbs.AttrState
	attr.State = to
	if from := e.QP.Attr().State; to == from+1 && to <= verbs.StateRTS {
		mask |= steps[e.QP.Config().Type][from].required
	}
	return e.QP.Modify(attr, mask)
}

// climb takes a queue pair up through the states, as far as to.
func climb(t *rig.T, e, peer *rig.End, to verbs.State) {
	t.Helper()
	for state := e.QP.Attr().State + 1; state <= to; state++ {
		if state != verbs.StateSQE { // only a failure leads there
			t.Must(move(e, peer, state))
		}
	}
}

func transitionsTakeExactlyTheirAttributes(t *rig.T) {
	onEachType(t, func(t *rig.T, config verbs.QPConfig) {
		a, b := t.Host().End(config), t.Host().End(config)
		attr := a.AttrFor(b.QP.Endpoint())
		for from, step := range steps[config.Type] {
			attr.State = verbs.State(from + 1)
			for bit := verbs.AttrPort; bit <= verbs.AttrNotifyDrained; bit <<= 1 {
				if bit&step.optional == 0 { // so it is now missing, or in excess
					t.WantError(a.QP.Modify(attr, verbs.AttrState|step.required^bit), syscall.EINVAL, bit.String())
					a.WantState(verbs.State(from))
				}
			}
			t.Must(a.QP.Modify(attr, verbs.AttrState|step.required|step.optional))
			a.WantState(attr.State)
		}
		b.BringUp(a.QP.Endpoint())
		a.Reaches(b)

		got := a.QP.Attr()
		if config.Type == verbs.RC {
			attr.QKey, attr.SendPSN = got.QKey, got.SendPSN // the first is for UD, and the second may have advanced
			t.Want(got == attr, "the attributes are %+v, want %+v", got, attr)
		}
	})
}

func onlyLegalTransitionsAreMade(t *rig.T) {
	legal := map[verbs.State][]verbs.State{
		verbs.StateReset: {verbs.StateInit},
		verbs.StateInit:  {verbs.StateInit, verbs.StateRTR},
		verbs.StateRTR:   {verbs.StateRTS},
		verbs.StateRTS:   {verbs.StateRTS, verbs.StateSQD},
		verbs.StateSQD:   {verbs.StateRTS, verbs.StateSQD},
		verbs.StateError: {},
	}
	onEachType(t, func(t *rig.T, config verbs.QPConfig) {
		a, b := t.Host().End(config), t.Host().End(config)
		for from, onward := range legal {
			for to := range verbs.StateError + 2 {
				if from == verbs.StateReset && to == verbs.StateError {
					continue // adapters differ
				}
				a.MoveTo(verbs.StateReset)
				climb(t, a, b, from)
				err, want := move(a, b, to), to
				if to != verbs.StateReset && to != verbs.StateError && !slices.Contains(onward, to) {
					t.WantError(err, syscall.EINVAL, to.String())
					err, want = nil, from
				}
				t.Must(err)
				a.WantState(want)
			}
		}
	})
}

func badAttributeValuesChangeNothing(t *rig.T) {
	a, b := t.Host().End(verbs.QPConfig{}), t.Host().End(verbs.QPConfig{})
	limits := a.Device.Attr()
	for _, bad := range []struct {
		to      verbs.State
		mention string
		spoil   rig.Tuning
	}{
		{verbs.StateInit, "port", func(attr *verbs.QPAttr) { attr.Port = 0 }},
		{verbs.StateInit, "port", func(attr *verbs.QPAttr) { attr.Port = limits.Ports + 1 }},
		{verbs.StateInit, "P_?Key", func(attr *verbs.QPAttr) { attr.PKeyIndex = len(a.Port().PKeys) }},
		{verbs.StateRTR, "MTU", func(attr *verbs.QPAttr) { attr.MTU = 1000 }},
		{verbs.StateRTR, "MTU", func(attr *verbs.QPAttr) { attr.MTU = 8192 }},
		{verbs.StateRTR, "QPN", func(attr *verbs.QPAttr) { attr.DestQPN += 1 << 24 }},
		{verbs.StateRTR, "LID|GID", func(attr *verbs.QPAttr) { attr.Dest = verbs.AHAttr{} }},
		{verbs.StateRTR, "IRD", func(attr *verbs.QPAttr) { attr.IRD = limits.MaxReads + 1 }},
		{verbs.StateRTR, "IRD", func(attr *verbs.QPAttr) { attr.IRD = -1 }},
		{verbs.StateRTR, "MinRNRTimer", func(attr *verbs.QPAttr) { attr.MinRNRTimer = 32 }},
		{verbs.StateRTS, "ORD", func(attr *verbs.QPAttr) { attr.ORD = limits.MaxReads + 1 }},
		{verbs.StateRTS, "RNRRetry", func(attr *verbs.QPAttr) { attr.RNRRetry = 8 }},
		{verbs.StateRTS, "RetryCount", func(attr *verbs.QPAttr) { attr.RetryCount = 8 }},
		{verbs.StateRTS, "Timeout", func(attr *verbs.QPAttr) { attr.Timeout = 32 }},
	} {
		climb(t, a, b, bad.to-1)
		before := a.QP.Attr()
		t.WantError(move(a, b, bad.to, bad.spoil), syscall.EINVAL, bad.mention)
		t.Want(a.QP.Attr() == before, "a refused call changed %+v to %+v", before, a.QP.Attr())
	}
	climb(t, a, b, verbs.StateRTS)
	b.BringUp(a.QP.Endpoint())
	a.Reaches(b)
}

func postingNeedsTheRightState(t *rig.T) {
	onEachType(t, func(t *rig.T, config verbs.QPConfig) {
		a, b := t.Host().End(config), t.Host().End(config)
		t.WantError(a.QP.PostRecv(verbs.RecvWR{}), syscall.EINVAL, "RESET")
		for state := range verbs.StateRTS {
			climb(t, a, b, state)
			t.WantError(a.QP.PostSend(a.SendTo(b, nil)), syscall.EINVAL, state.String())
			if state == verbs.StateInit {
				a.Recv(1, a.Buffer(verbs.GRHLen).All())
			}
		}
		b.BringUp(a.QP.Endpoint())
		b.Do(b.SendTo(a, nil))
		a.Received(1)
	})
}

func theFirstMessageInRTRRaisesAnEvent(t *rig.T) {
	a, b := t.Host().End(verbs.QPConfig{}), t.Host().End(verbs.QPConfig{})
	climb(t, b, a, verbs.StateRTR)
	a.BringUp(b.QP.Endpoint())
	b.NoEvent(verbs.EventEstablished)
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead, verbs.OpSend} {
		transfer(t, a, b, op, 100)
	}
	t.Want(b.Event(verbs.EventEstablished).QP == b.QP, "the event is for another object")
	b.NoEvent(verbs.EventEstablished)
	climb(t, b, a, verbs.StateRTS)
	b.Reaches(a)
	a.NoEvent(verbs.EventEstablished)
}

func aDrainedSendQueueHoldsRequests(t *rig.T) {
	a, b := usedPair(t)
	a.Post(verbs.SendWR{ID: 1})
	awaitRNR(t, a, b)
	t.Must(a.QP.Modify(verbs.QPAttr{State: verbs.StateSQD}, verbs.AttrState|verbs.AttrNotifyDrained))
	src, dst := a.Buffer(8), b.Buffer(8)
	a.Post(dst.Request(verbs.OpWrite, 0, src.All()))
	a.NoEvent(verbs.EventSQDrained)

	b.Recv(0, nil)
	b.Received(0)
	a.Sent(1)
	t.Want(a.Event(verbs.EventSQDrained).QP == a.QP, "the event is for another object")
	b.Reaches(a)
	transfer(t, b, a, verbs.OpRead, 100)
	t.Quiet(a.SendCQ)
	dst.Check()

	a.MoveTo(verbs.StateRTS)
	a.Sent(0)
	dst.Expect(0, src.Bytes())
	a.MoveTo(verbs.StateSQD)
	a.NoEvent(verbs.EventSQDrained) // none was asked for
}

func resetMakesAQueuePairNew(t *rig.T) {
	onEachType(t, func(t *rig.T, config verbs.QPConfig) {
		a, b := t.Pair(config)
		for round := range 6 {
			a.Reaches(b)
			b.Reaches(a)
			if round%2 == 0 {
				a.MoveTo(verbs.StateError)
			} else {
				a.Recv(9, nil) // vanishes without a completion
			}
			a.MoveTo(verbs.StateReset)
			t.Must(a.QP.Err())
			if round%3 == 0 {
				b = t.Host().End(config)
			} else {
				b.MoveTo(verbs.StateReset)
			}
			t.Connect(a, b)
		}
		a.Reaches(b)
	})
}

func everyAdvertisedAddressConnects(t *rig.T) {
	h := t.Host()
	port := h.Port()
	ways := map[string]rig.Tuning{}
	if port.LinkLayer == "InfiniBand" {
		ways["LID"] = func(attr *verbs.QPAttr) { attr.Dest.GID = verbs.GID{} }
	}
	for i, gid := range port.GIDs {
		ways[fmt.Sprint("GID ", i)] = func(attr *verbs.QPAttr) { attr.Dest = verbs.AHAttr{GID: gid, GIDIndex: i} }
	}
	for name, tune := range ways {
		t.Run(name, func(t *rig.T) {
			a, b := t.RC(tune)
			a.Reaches(b)
			b.Reaches(a)
		})
	}

	e := h.End(verbs.QPConfig{})
	t.Must(e.QP.Init())
	for _, index := range []int{-1, len(port.GIDs)} {
		empty := verbs.AHAttr{GID: port.GIDs[0], GIDIndex: index}
		t.WantError(closed(h.PD.NewAH(empty)), syscall.EINVAL, port.GIDs[0].String())
		t.WantError(move(e, e, verbs.StateRTR, func(attr *verbs.QPAttr) { attr.Dest = empty }), syscall.EINVAL, port.GIDs[0].String())
	}
}

func theQueuePairsOwnRightsApply(t *rig.T) {
	for _, op := range oneSidedOps {
		a, b := usedPair(t)
		local, remote := a.Buffer(8), b.Buffer(8)
		t.Must(b.QP.Modify(verbs.QPAttr{Access: verbs.RemoteAccess &^ rightFor(op)}, verbs.AttrAccess))
		a.Post(remote.Request(op, 0, local.All()))
		wc := t.Next(a.SendCQ)
		t.Want(wc.Status == verbs.StatusRemoteAccess || wc.Status == verbs.StatusRemoteInvalidRequest, "a forbidden %v gave %+v", op, wc)
		t.WantText(wc.Err, saysRight)
		local.Check()
		remote.Check()
	}
}
