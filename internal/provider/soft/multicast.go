package soft

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// A groupTable knows which queue pairs are in which multicast groups.
type groupTable struct {
	mu      sync.Mutex // taken before any other
	members atomic.Pointer[map[provider.GID][]link.Owner]
}

// Members implements [link.Directory].
func (d *device) Members(group provider.GID) []link.Owner {
	if members := d.groups.members.Load(); members != nil {
		return (*members)[group]
	}
	return nil
}

// set needs mu.
func (t *groupTable) set(group provider.GID, owners []link.Owner) {
	members := map[provider.GID][]link.Owner{}
	if old := t.members.Load(); old != nil {
		maps.Copy(members, *old)
	}
	if members[group] = owners; len(owners) == 0 {
		delete(members, group)
	}
	t.members.Store(&members)
}

func (t *groupTable) full() bool {
	members := t.members.Load()
	return members != nil && len(*members) == maxGroups
}

func (q *qp) AttachMulticast(group provider.GID) error {
	d := q.device
	d.groups.mu.Lock()
	defer d.groups.mu.Unlock()
	members := d.Members(group)
	switch {
	case q.typ != provider.UD || !group.IsMulticast():
		return invalid("multicast needs a UD queue pair and a GID that starts with ff; this is %v and %v", q.typ, group)
	case slices.Contains(members, link.Owner(q)):
		return nil
	case len(members) == 0 && d.groups.full():
		return full("the device is in its limit of %d multicast groups", maxGroups)
	}
	if err := q.addGroups(1); err != nil {
		return err
	}
	if len(members) == 0 {
		if err := d.udp.Join(group); err != nil {
			_ = q.addGroups(-1) // it cannot have been closed
			return fmt.Errorf("verbs: join %v: %w", group, err)
		}
	}
	d.groups.set(group, append(slices.Clone(members), q))
	return nil
}

func (q *qp) DetachMulticast(group provider.GID) error {
	d := q.device
	d.groups.mu.Lock()
	defer d.groups.mu.Unlock()
	members := d.Members(group)
	i := slices.Index(members, link.Owner(q))
	if i < 0 {
		return invalid("QP %#06x is not attached to %v", q.num, group)
	}
	if d.groups.set(group, slices.Delete(slices.Clone(members), i, i+1)); len(members) == 1 {
		d.udp.Leave(group)
	}
	return q.addGroups(-1)
}

func (q *qp) addGroups(n int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.destroyed {
		return errClosed("queue pair")
	}
	q.groups += n
	return nil
}
