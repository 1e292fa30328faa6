package rdma

import (
	"context"
	"crypto/rand"
	"fmt"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

const (
	qkey = 0x11111111

	// A sender that outruns the receives tries again after 10 µs.
	shortestRNRWait = 1
)

// An address tells the peer how to reach one end's queue pairs and memory.
type address struct {
	Endpoints []verbs.Endpoint `json:"endpoints"`
	Memory    uint64           `json:"memory"`
	RKey      uint32           `json:"rkey"`

	// Token is the private data by which the server's cm listener knows its client.
	Token string `json:"token,omitempty"`
}

func (s *Session) sendAddress(token string) {
	s.control.send(kindAddress, address{s.Local, s.memory.region.Addr(), s.memory.region.RKey(), token})
}

func (s *Session) receiveAddress() (address, error) {
	var peer address
	if err := s.control.receive(kindAddress, &peer); err != nil {
		return peer, err
	}
	if len(peer.Endpoints) != s.Options.QueuePairs {
		return peer, fmt.Errorf("%s has %d queue pairs in place of %d", s.control.peer, len(peer.Endpoints), s.Options.QueuePairs)
	}
	s.Remote, s.peerMemory, s.peerKey = peer.Endpoints, peer.Memory, peer.RKey
	return peer, nil
}

// connectClient spends no memory until the server has agreed, so that a refusal is prompt.
func (s *Session) connectClient() error {
	s.control.send(kindOptions, s.Options)
	server, err := s.receiveAddress()
	if err != nil {
		return err
	}
	if err := s.makeQueues(); err != nil {
		return err
	}
	s.sendAddress("")
	if !s.Options.UseCM {
		return s.connectByHand()
	}
	return s.connectByCM(func(ctx context.Context, params cm.Params) (*cm.Conn, error) {
		params.PrivateData = []byte(server.Token)
		return s.cmConfig().Dial(ctx, s.control.remote.String(), params)
	})
}

func (s *Session) connectServer() error {
	if err := s.makeQueues(); err != nil {
		return err
	}
	if !s.Options.UseCM {
		s.sendAddress("")
		if _, err := s.receiveAddress(); err != nil {
			return err
		}
		return s.connectByHand()
	}
	// The control listener has given up its port, so a firewall needs no second one open.
	listener, err := s.cmConfig().Listen(s.control.local.String())
	if err != nil {
		return err
	}
	defer listener.Close()
	token := rand.Text()
	s.sendAddress(token)
	if _, err := s.receiveAddress(); err != nil {
		return err
	}
	return s.connectByCM(func(ctx context.Context, params cm.Params) (*cm.Conn, error) {
		for {
			request, err := listener.Next(ctx)
			if err != nil {
				return nil, err
			}
			if string(request.PrivateData()) == token {
				return request.Accept(ctx, params)
			}
			_ = request.Reject(nil) // a stranger's fate does not matter
		}
	})
}

func (s *Session) connectByHand() error {
	o := &s.Options
	for i := range s.lanes {
		l, remote := &s.lanes[i], s.Remote[i]
		attr := l.qp.AttrFor(remote)
		attr.Port, attr.Dest.GIDIndex, attr.QKey = s.config.Port, s.config.GIDIndex, qkey
		attr.MTU, attr.IRD, attr.ORD = o.MTU, o.Reads, o.Reads
		attr.Timeout, attr.MinRNRTimer = uint8(o.QPTimeout), shortestRNRWait
		if err := l.qp.BringUp(attr); err != nil {
			return err
		}
		if err := s.aim(l, attr.Dest, remote.QPN, qkey); err != nil {
			return err
		}
	}
	return nil
}

func (s *Session) cmConfig() cm.Config {
	config := cm.Config{Device: s.device, LocalAddr: s.control.local.Addr()}
	if s.Options.qpType() == verbs.UD {
		config.Space = cm.SpaceUDP
	}
	return config
}

func (s *Session) connectByCM(connect func(context.Context, cm.Params) (*cm.Conn, error)) error {
	for i := range s.lanes {
		l := &s.lanes[i]
		ctx, cancel := context.WithTimeout(s.control.ctx, s.config.Timeout)
		conn, err := connect(ctx, cm.Params{QP: l.qp, IRD: s.Options.Reads, ORD: s.Options.Reads})
		cancel()
		if err != nil {
			return err
		}
		s.own(conn.Close)
		dest, qpn, key := conn.Datagram()
		if err := s.aim(l, dest, qpn, key); err != nil {
			return err
		}
	}
	return nil
}

// aim gives a UD lane its destination.
func (s *Session) aim(l *lane, dest verbs.AHAttr, qpn, key uint32) error {
	if s.Options.qpType() != verbs.UD {
		return nil
	}
	ah, err := s.pd.NewAH(dest)
	if err != nil {
		return err
	}
	s.own(ah.Close)
	l.destination = verbs.SendWR{AH: ah, RemoteQPN: qpn, QKey: key}
	return nil
}
