package conformance

import (
	"crypto/rand"
	"syscall"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var datagramTests = []test{
	aDatagramLandsAtByte40, theGRHNamesBothPorts, aServerRepliesToEachSender, aDatagramNeedsTheQKeyAndAReceive,
	aDatagramMustFitTheMTUAndItsReceive, aDatagramNeedsAnAddressHandle, multicastReachesEachMemberOnce, badAttachmentsAreRefused,
	aListOfDatagramsGoesToManyPeers,
}

func aDatagramLandsAtByte40(t *rig.T) {
	a, b := t.Pair(ud)
	mtu := a.Port().MTU
	for i, size := range []int{0, 1, 39, 40, 41, 1500 % mtu, mtu - 1, mtu} {
		src, dst := a.Buffer(size+1), b.Buffer(verbs.GRHLen+size)
		b.Recv(1, append(dst.Part(0, 25), dst.Part(25, 15+size)...))
		wr := a.SendTo(b, append(src.Part(0, size/2), src.Part(size/2, size-size/2)...))
		wr.Op, wr.Imm = unreliableOps[i%2], 0xF1020304
		if size < 64 {
			wr.Flags = verbs.Inline
		}
		a.Do(wr)
		wc := b.Received(1)
		wantReceive(t, wc, wr, verbs.GRHLen+size)
		t.Want(wc.SrcQPN == a.QP.Num() && wc.SrcLID == a.Port().LID, "got %+v from %v", wc, a.QP.Endpoint())
		dst.ExpectDatagram(int(wc.Len), src.Bytes()[:size])
	}
}

// wantGRH checks a global route header, which is laid out as IPv6's.
func wantGRH(t *rig.T, wc verbs.WC, grh []byte, from, to verbs.GID) {
	t.Helper()
	const version, nextHeader = 6, 0x1B
	t.Want(wc.Flags&verbs.WithGRH != 0 && grh[0]>>4 == version && grh[6] == nextHeader &&
		verbs.GID(grh[8:]) == from && verbs.GID(grh[24:]) == to, "got %+v and header %x from %v to %v", wc, grh[:verbs.GRHLen], from, to)
}

func theGRHNamesBothPorts(t *rig.T) {
	a, b := t.Pair(ud)
	dst := b.Buffer(verbs.GRHLen)
	b.Recv(1, dst.All())
	a.Do(a.SendTo(b, nil))
	wantGRH(t, b.Received(1), dst.Bytes(), a.Port().GIDs[0], b.Port().GIDs[0])
}

func upUD(h *rig.Host) *rig.End {
	e := h.End(ud)
	e.BringUp(verbs.Endpoint{})
	return e
}

func aServerRepliesToEachSender(t *rig.T) {
	hub := t.Host()
	srq := hub.SRQ(verbs.SRQAttr{})
	server := hub.End(verbs.QPConfig{Type: verbs.UD, SRQ: srq})
	server.BringUp(verbs.Endpoint{})
	port := hub.Port()
	addresses := []verbs.AHAttr{{GID: port.GIDs[0]}}
	if port.LinkLayer == "InfiniBand" {
		addresses = append(addresses, verbs.AHAttr{LID: port.LID})
	}
	for _, address := range addresses {
		for _, client := range []*rig.End{upUD(t.Host()), upUD(hub)} {
			question, request, answer := client.Buffer(60), hub.Buffer(100), client.Buffer(100)
			t.Must(srq.PostRecv(verbs.RecvWR{SGL: request.All()}))
			client.Recv(0, answer.All())
			ah := client.AH(address)
			t.Want(ah.Attr() == address, "the handle for %+v says %+v", address, ah.Attr())
			client.Do(verbs.SendWR{SGL: question.All(), AH: ah, RemoteQPN: server.QP.Num(), QKey: rig.QKey})

			wc := server.Received(0)
			t.Want((wc.Flags&verbs.WithGRH != 0) == (address.GID != verbs.GID{}), "a send to %+v gave %+v", address, wc)
			back := hub.AH(verbs.ReplyAddr(wc, request.Bytes()))
			server.Do(verbs.SendWR{SGL: request.Part(verbs.GRHLen, 60), AH: back, RemoteQPN: wc.SrcQPN, QKey: rig.QKey})
			answer.ExpectDatagram(int(client.Received(0).Len), question.Bytes())
		}
	}
}

func aDatagramNeedsTheQKeyAndAReceive(t *rig.T) {
	a, b := t.Pair(ud)
	wr, dst := a.SendTo(b, nil), b.Buffer(verbs.GRHLen)
	dropped(t, a, b, wr)

	b.Recv(1, dst.All())
	wr.QKey = rig.QKey + 1
	dropped(t, a, b, wr)
	dst.Check()
	wr.QKey = 1 << 31 // stands for the sender's own
	a.Do(wr)
	b.Received(1)

	t.Must(b.QP.Modify(verbs.QPAttr{QKey: 5}, verbs.AttrQKey))
	b.Recv(2, dst.All())
	dropped(t, a, b, wr)
	wr.QKey = 5
	a.Do(wr)
	b.Received(2)

	t.Must(b.QP.Close())
	a.Do(wr) // nobody tells the sender
	a.WantState(verbs.StateRTS)
}

func aDatagramMustFitTheMTUAndItsReceive(t *rig.T) {
	a, b := t.Pair(ud)
	a.Fails(a.SendTo(b, a.Buffer(a.Port().MTU+1).All()), verbs.StatusLocalLength, "MTU")
	a.WantState(verbs.StateSQE)
	a.MoveTo(verbs.StateRTS)
	a.Reaches(b)

	b.Recv(1, b.Buffer(verbs.GRHLen+99).All())
	a.Do(a.SendTo(b, a.Buffer(100).All()))
	b.Completes(b.RecvCQ, 1, verbs.StatusLocalLength, saysLength)
}

func aDatagramNeedsAnAddressHandle(t *rig.T) {
	a, b := t.Pair(ud)
	t.WantError(closed(a.PD.NewAH(verbs.AHAttr{})), syscall.EINVAL, "LID|GID")
	wr := a.SendTo(b, nil)
	address := wr.AH.Attr()
	t.Must(wr.AH.Close())
	for _, wr.AH = range []verbs.AH{nil, wr.AH, a.OtherDomain().AH(address), b.AH(address)} {
		// An adapter may find the fault at once, or when the request's turn comes.
		err := a.QP.PostSend(wr)
		if err == nil {
			err = t.Next(a.SendCQ).Err
			a.MoveTo(verbs.StateRTS)
		}
		t.WantText(err, "AH|address handle")
	}
	a.Reaches(b)
}

// newGroup returns a link-local group that no other test, in any process, uses.
func newGroup() verbs.GID {
	group := verbs.GID{0xFF, 0x12}
	rand.Read(group[4:])
	return group
}

func multicastReachesEachMemberOnce(t *rig.T) {
	group, shared := newGroup(), t.Host()
	sender, leaver, outsider := upUD(t.Host()), upUD(shared), upUD(shared)
	members := []*rig.End{sender, upUD(shared), upUD(t.Host()), leaver}
	attach := func(e *rig.End, group verbs.GID) {
		t.Must(e.QP.AttachMulticast(group))
		t.Cleanup(func() { _ = e.QP.DetachMulticast(group) }) // the leaver has done so
	}
	for _, member := range members {
		attach(member, group)
	}
	t.Must(leaver.QP.AttachMulticast(group)) // a second time changes nothing
	attach(outsider, newGroup())
	outsider.Recv(0, outsider.Buffer(kib).All())

	ah := sender.AH(verbs.AHAttr{GID: group})
	round := func(members []*rig.End) {
		src := sender.Buffer(sender.Port().MTU)
		var buffers []*rig.Buffer
		for i, member := range members {
			buffers = append(buffers, member.Buffer(verbs.GRHLen+len(src.Bytes())))
			member.Recv(0, buffers[i].All())
		}
		sender.Do(verbs.SendWR{SGL: src.All(), AH: ah, RemoteQPN: verbs.MulticastQPN, QKey: rig.QKey})
		for i, member := range members {
			wc := member.Received(0)
			t.Want(wc.SrcQPN == sender.QP.Num(), "got %+v from %v", wc, sender.QP.Endpoint())
			wantGRH(t, wc, buffers[i].Bytes(), sender.Port().GIDs[0], group)
			buffers[i].ExpectDatagram(int(wc.Len), src.Bytes())
		}
	}
	round(members)
	t.WantError(leaver.QP.Close(), verbs.ErrBusy, "multicast")
	t.Must(leaver.QP.DetachMulticast(group))
	leaver.Recv(0, leaver.Buffer(kib).All())
	round(members[:3])
	t.Quiet(leaver.RecvCQ)
	t.Quiet(outsider.RecvCQ)
	for _, member := range members {
		t.Want(member.Device.Counters().Dropped == 0, "a member got a second copy: %+v", member.Device.Counters())
	}
}

func badAttachmentsAreRefused(t *rig.T) {
	e := upUD(t.Host())
	t.WantError(e.QP.AttachMulticast(e.Port().GIDs[0]), syscall.EINVAL, "multicast")
	t.WantError(e.QP.DetachMulticast(newGroup()), syscall.EINVAL, "attached")
	t.WantError(e.End(verbs.QPConfig{}).QP.AttachMulticast(newGroup()), syscall.EINVAL, "UD")
	t.Must(e.QP.Close())
	t.WantError(e.QP.AttachMulticast(newGroup()), verbs.ErrClosed)
}

func aListOfDatagramsGoesToManyPeers(t *rig.T) {
	const count, size = 30, 200
	a, far := upUD(t.Host()), t.Host()
	peers := []*rig.End{upUD(far), upUD(far), upUD(t.Host()), a}
	src := a.Buffer(count + size)
	var list []verbs.SendWR
	var buffers []*rig.Buffer
	for i := range count {
		peer := peers[i%len(peers)]
		buffers = append(buffers, peer.Buffer(verbs.GRHLen+size))
		peer.Recv(uint64(i), buffers[i].All())
		list = append(list, a.SendTo(peer, src.Part(i, size)))
		list[i].Flags = verbs.Unsignalled
	}
	list[2].Flags, list[count-1].ID, list[count-1].Flags = verbs.Unsignalled|verbs.Solicited, 1, 0
	t.Must(peers[2].RecvCQ.Arm(true))
	a.Post(list...)
	a.Sent(1)
	wantNotified(t, peers[2].RecvCQ, true)
	for i, buffer := range buffers {
		buffer.ExpectDatagram(int(peers[i%len(peers)].Received(uint64(i)).Len), list[i].SGL[0].Buf)
	}
}
