package cmid

import (
	"crypto/rand"
	"net/netip"
	"syscall"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// groupLID is the LID of every group, which is known by its GID.
const groupLID = 0xC001

type membership struct {
	gid      verbs.GID
	sendOnly bool
	attached *verbs.QP
}

func (m *membership) detach() {
	if m.attached != nil {
		_ = m.attached.DetachMulticast(m.gid) // the program may have done so
		m.attached = nil
	}
}

// gidOf maps an IPv4 group as Linux does for the UDP port space. An unspecified address gets a new group.
func gidOf(group netip.Addr) verbs.GID {
	switch {
	case group.IsUnspecified():
		gid := verbs.GID{0xFF, 0x12, 0xA0, 0x1B, 0xFF, 0xFF}
		rand.Read(gid[8:])
		return gid
	case group.Is4():
		ip := group.As4()
		return verbs.GID{0xFF, 0x12, 0x40, 0x1B, 0xFF, 0xFF, 0, 1, 12: ip[0] & 0x0F, ip[1], ip[2], ip[3]}
	}
	return group.As16()
}

// Join raises MulticastJoin. Taking that event attaches the identifier's queue pair, unless it only sends.
func (id *ID) Join(group netip.Addr, sendOnly bool, cookie uint64) error {
	mu.Lock()
	defer mu.Unlock()
	switch group = group.Unmap(); {
	case !id.looksUp():
		return invalid("multicast needs an identifier in the UDP port space")
	case !id.route.OnDevice:
		return invalid("bind the identifier to one address, or resolve the group's, before it joins")
	case !group.IsMulticast() && !group.IsUnspecified():
		return invalid("%v is not a multicast address", group)
	case id.groups[group] != nil:
		return provider.Errorf(syscall.EADDRINUSE, "the identifier has already joined %v", group)
	case id.groups == nil:
		id.groups = map[netip.Addr]*membership{}
	}
	m := &membership{gid: gidOf(group), sendOnly: sendOnly}
	id.groups[group] = m
	id.raise(Event{
		Kind: MulticastJoin, Params: Params{QPN: verbs.MulticastQPN}, QKey: QKey,
		Dest: verbs.AHAttr{LID: groupLID, GID: m.gid}, Cookie: cookie, group: group,
	})
	return nil
}

func (id *ID) completeJoin(event *Event) {
	m, qp := id.groups[event.group], id.Owner.QP()
	if qp == nil || m.sendOnly {
		return
	}
	if err := qp.AttachMulticast(m.gid); err != nil {
		event.Kind, event.Status = MulticastError, -int(bridge.Refuse("rdma_join_multicast", err))
		return
	}
	m.attached = qp
}

// Leave undoes Join, or cancels one whose event has not been taken.
func (id *ID) Leave(group netip.Addr) error {
	mu.Lock()
	defer mu.Unlock()
	group = group.Unmap()
	m := id.groups[group]
	if m == nil {
		return provider.Errorf(syscall.EADDRNOTAVAIL, "the identifier has not joined %v", group)
	}
	m.detach()
	delete(id.groups, group)
	id.channel.queue.Discard(&id.events, func(e Event) bool { return e.group == group })
	return nil
}

// ReleaseQP detaches the identifier's queue pair from its groups, and has the Owner forget
// it, so that it can be closed and freed while another thread takes events.
func (id *ID) ReleaseQP() {
	mu.Lock()
	defer mu.Unlock()
	id.Owner.ForgetQP()
	for _, m := range id.groups {
		m.detach()
	}
}
