// Package udp carries the datagrams of UD queue pairs over UDP.
//
// Unicast goes between the devices' own ports, with flow control, so that a
// sender does not overrun the receiver's socket. A multicast group is an IP
// multicast group of the kernel, so nobody keeps a list of members. Each
// datagram is sent to it on the loopback interface, for this host, and if the
// device has an address on a network, once more there, for the other hosts.
package udp

import (
	"fmt"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// A Port is the UDP side of one device.
type Port struct {
	engine  *link.Engine
	dir     link.Directory
	portOf  func(qpn uint32) uint16
	home    attachment // of the unicast socket
	unicast *receiver  // nil if the device has no address
	out     sender

	mu      sync.Mutex // never held while waiting for a source
	closed  bool
	outlets []outlet // where multicast is sent; made on first use
	groups  map[provider.GID][]*receiver
}

// An outlet is a socket that is set up to send multicast on one interface.
type outlet struct {
	fd int
	on attachment
}

// Open binds addr for unicast. If addr is not valid, it creates no socket, and
// multicast stays within this host. portOf gives the UDP port of the device that has a QP number.
func Open(engine *link.Engine, dir link.Directory, addr netip.AddrPort, portOf func(qpn uint32) uint16) (*Port, error) {
	p := &Port{engine: engine, dir: dir, portOf: portOf, home: loopback, groups: map[provider.GID][]*receiver{}}
	p.out.engine = engine
	p.out.gate = gate{credits: map[netip.AddrPort]*credit{}, timer: clock.StoppedTimer(p.out.release)}
	if addr.IsValid() {
		if err := p.bind(addr); err != nil {
			return nil, fmt.Errorf("open UDP port %v: %w", addr, err)
		}
	}
	return p, nil
}

func (p *Port) bind(addr netip.AddrPort) (err error) {
	if p.home, err = attachmentOf(addr.Addr().Unmap()); err != nil {
		return err
	}
	fd, err := p.home.openSender(addr.Port())
	if err != nil {
		return err
	}
	p.unicast, err = p.startReceiver(fd, audience{})
	return err
}

// To returns a link to the devices of a host. It needs no closing.
func (p *Port) To(host netip.Addr) link.Link {
	r := &route{sender: &p.out, port: p, peer: host.Unmap()}
	if p.unicast != nil {
		r.source = p.unicast.source
		r.targets = []target{{p.unicast.fd, p.home.sockaddr(r.peer)}}
	}
	return r
}

// ToGroup returns a link to the members of a group, which the device need not
// have joined. It needs no closing.
func (p *Port) ToGroup(group provider.GID) (link.Link, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.openOutlets(); err != nil {
		return nil, fmt.Errorf("send to multicast group %v: %w", group, err)
	}
	r := &route{sender: &p.out, port: p, peer: group.Addr(), multicast: true}
	for _, o := range p.outlets {
		r.targets = append(r.targets, target{o.fd, o.on.sockaddr(o.on.groupAddr(group))})
	}
	return r, nil
}

// openOutlets needs mu. The first outlet is the loopback one, and has a socket of its own.
func (p *Port) openOutlets() error {
	if p.closed {
		return net.ErrClosed
	}
	if p.outlets != nil {
		return nil
	}
	fd, err := loopback.openSender(0)
	if err != nil {
		return err
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0) // nobody reads it; cannot fail
	if p.outlets = []outlet{{fd, loopback}}; p.home.onNetwork() {
		p.outlets = append(p.outlets, outlet{p.unicast.fd, p.home})
	}
	return nil
}

// Join makes the group's datagrams arrive. The caller holds no owner's lock, and has not joined it yet.
func (p *Port) Join(group provider.GID) error {
	receivers, err := p.listen(group)
	p.mu.Lock()
	if err == nil && p.closed {
		err = net.ErrClosed
	}
	if err == nil {
		p.groups[group] = receivers
	}
	p.mu.Unlock()
	if err != nil {
		closeAll(receivers)
		return fmt.Errorf("join multicast group %v: %w", group, err)
	}
	return nil
}

// listen opens a socket for each group and interface, since by default the kernel
// allows a socket only 20 groups. After an error it returns what there is to close.
func (p *Port) listen(group provider.GID) (receivers []*receiver, err error) {
	attachments := []attachment{loopback}
	if p.home.onNetwork() {
		attachments = append(attachments, p.home)
	}
	for _, on := range attachments {
		fd, err := on.openMember(group)
		if err != nil {
			return receivers, err
		}
		r, err := p.startReceiver(fd, audience{group: group, exceptFrom: on.siblings})
		if err != nil {
			return receivers, err
		}
		receivers = append(receivers, r)
	}
	return receivers, nil
}

// Leave undoes Join. The caller holds no owner's lock.
func (p *Port) Leave(group provider.GID) {
	p.mu.Lock()
	receivers := p.groups[group]
	delete(p.groups, group)
	p.mu.Unlock()
	closeAll(receivers)
}

// Close frees every socket. What is sent afterwards is dropped. The caller holds no owner's lock.
func (p *Port) Close() {
	p.mu.Lock()
	wasClosed, groups, outlets := p.closed, p.groups, p.outlets
	p.closed, p.groups = true, nil
	p.mu.Unlock()
	if wasClosed {
		return
	}
	p.out.close()
	for _, receivers := range groups {
		closeAll(receivers)
	}
	if outlets != nil {
		unix.Close(outlets[0].fd)
	}
	if p.unicast != nil {
		p.unicast.close()
	}
}

func closeAll(receivers []*receiver) {
	for _, r := range receivers {
		r.close()
	}
}
