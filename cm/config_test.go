package cm_test

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

func TestAddressesOfEveryKindConnect(t *testing.T) {
	onEachLink(t, func(t *rig.T) {
		for _, way := range []struct{ listen, dial, reached string }{
			{"127.0.0.1", "127.0.0.1", "127.0.0.1"},
			{"::1", "::1", "::1"},
			{"127.0.0.1", "::ffff:127.0.0.1", "127.0.0.1"},
			{"127.0.0.1", "", "127.0.0.1"},
			{"", "127.4.5.6", "127.4.5.6"},
			{"", "::1", "::1"},
			{"0.0.0.0", "127.0.0.1", "127.0.0.1"},
			{"localhost", "localhost", "127.0.0.1"},
		} {
			t.Run(fmt.Sprintf("%q to %q", way.dial, way.listen), func(t *rig.T) {
				s := serve(t, cm.SpaceTCP, net.JoinHostPort(way.listen, "0"))
				s.address = net.JoinHostPort(way.dial, strconv.Itoa(int(s.Addr().Port())))
				client, server := s.works()
				c, want := client.Conn, netip.AddrPortFrom(netip.MustParseAddr(way.reached), s.Addr().Port())
				t.Want(c.RemoteAddr() == want && server.Conn.LocalAddr() == want && server.Conn.RemoteAddr() == c.LocalAddr(),
					"the client has %v to %v, and the server %v to %v", c.LocalAddr(), c.RemoteAddr(), server.Conn.RemoteAddr(), server.Conn.LocalAddr())
			})
		}
	})
}

func TestLocalAddrChoosesTheSource(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		s.client.LocalAddr = netip.MustParseAddr("127.7.8.9")
		_, server := s.works()
		t.Want(server.Conn.RemoteAddr().Addr() == s.client.LocalAddr, "the client came from %v", server.Conn.RemoteAddr())
	})
}

func TestBadAddressesAreNamed(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for _, address := range []string{"127.0.0.1", "127.0.0.1:65536", "::1:80", ""} {
			wantOpError(t, rig.ErrOf(cm.Listen(address)), "listen")
			wantOpError(t, rig.ErrOf(cm.Dial(t.Context(), address, cm.Params{})), "dial")
		}
		t.WantError(rig.ErrOf(cm.Listen(s.address)), syscall.EADDRINUSE, s.address)
	})
}

func TestBadParamsAreRefusedBeforeDialling(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		most := s.Device().Attr().MaxReads
		up := s.clientHost.End(verbs.QPConfig{})
		t.Must(up.QP.Connect(up.QP.Endpoint()))
		for mention, params := range map[string]cm.Params{
			"private data": {PrivateData: make([]byte, cm.MaxPrivateData+1)},
			"IRD":          {IRD: most + 1},
			"ORD":          {ORD: -2},
			"RNRRetry":     {RNRRetry: 8},
			"SendWR":       {Cap: verbs.QPCap{SendWR: s.Device().Attr().MaxWR + 1}},
			"port space":   {QP: s.clientHost.End(verbs.QPConfig{Type: verbs.UD}).QP},
			"RTS":          {QP: up.QP},
		} {
			t.WantError(rig.ErrOf(s.dial(params)), syscall.EINVAL, mention)
		}
		up.Reaches(up)
		t.WantText(rig.ErrOf(s.Next(t.Briefly())), "deadline")
	})
}

func TestReadLimitsAreLoweredToThePeers(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		most := s.Device().Attr().MaxReads
		for _, terms := range []struct {
			client, server cm.Params
			ird, ord       int // the client's
		}{
			{ird: most, ord: most},
			{client: cm.Params{IRD: 2, ORD: 5}, ird: 2, ord: 5},
			{client: cm.Params{IRD: 4, ORD: 4}, server: cm.Params{IRD: 1, ORD: 3}, ird: 3, ord: 1},
			{server: cm.Params{ORD: cm.None}, ird: 0, ord: most},
			{server: cm.Params{IRD: cm.None}, ird: most, ord: 0},
		} {
			client, server := s.connect(terms.client, terms.server)
			ird, ord := client.Conn.ReadLimits()
			serverIRD, serverORD := server.Conn.ReadLimits()
			t.Want(ird == terms.ird && ord == terms.ord && serverIRD == ord && serverORD == ird,
				"%+v gave the client %d and %d, and the server %d and %d", terms, ird, ord, serverIRD, serverORD)

			const count = 50
			local, remote := client.Buffer(100_000), server.Buffer(100_000)
			read := remote.Request(verbs.OpRead, 0, local.All())
			if ord == 0 {
				t.WantError(client.QP.PostSend(read), syscall.EINVAL, "ORD")
				continue
			}
			for range count {
				client.Post(read)
			}
			for range count {
				client.Sent(0)
			}
			local.Expect(0, remote.Bytes())
		}
	})
}

func TestRNRRetryCanBeLimited(t *testing.T) {
	withService(t, func(t *rig.T, s *service) {
		for _, retries := range []int{cm.None, 2} {
			client, server := s.connect(cm.Params{RNRRetry: retries}, cm.Params{})
			client.Fails(verbs.SendWR{}, verbs.StatusRNRRetryExceeded, "no receive")
			t.WantText(ended(t, client), "no receive")
			t.WantText(ended(t, server))
		}
	})
}

func TestBothMPARevisionsConnect(t *testing.T) {
	onEachLink(t, func(t *rig.T) {
		t.Target.Config.MPARevision = 1
		client, server := serve(t, cm.SpaceTCP, anyPort).works()
		local, remote := server.Buffer(100), client.Buffer(100)
		server.Do(remote.Request(verbs.OpRead, 0, local.All()))
		local.Expect(0, remote.Bytes())
	})
}

func TestEachPortSpaceServesOnlyItsOwnClients(t *testing.T) {
	onEachLink(t, func(t *rig.T) {
		for _, space := range []cm.PortSpace{cm.SpaceTCP, cm.SpaceSDP, cm.SpaceIB} {
			s := serve(t, space, anyPort)
			for _, s.client.Space = range []cm.PortSpace{cm.SpaceTCP, cm.SpaceUDP, cm.SpaceSDP, cm.SpaceIB} {
				if s.client.Space == space {
					s.works()
				} else {
					t.WantError(rig.ErrOf(s.dial(cm.Params{})), syscall.ECONNREFUSED, "port space")
				}
			}
		}
	})
}

func TestTheUDPSpaceLooksUpADatagramQueuePair(t *testing.T) {
	onEachLink(t, func(t *rig.T) {
		s := serve(t, cm.SpaceUDP, anyPort)
		send := func(from, to *rig.End) {
			dest, qpn, qkey := from.Conn.Datagram()
			t.Want(qpn == to.QP.Num(), "the look-up gave queue pair %d, want %d", qpn, to.QP.Num())
			src, dst := from.Buffer(100), to.Buffer(200)
			to.Recv(1, dst.All())
			from.Do(verbs.SendWR{SGL: src.All(), AH: from.AH(dest), RemoteQPN: qpn, QKey: qkey})
			dst.ExpectDatagram(int(to.Received(1).Len), src.Bytes())
		}
		shared := s.serverHost.End(verbs.QPConfig{Type: verbs.UD}).QP
		for _, qp := range []*verbs.QP{nil, shared, shared} {
			client, server := s.connect(cm.Params{}, cm.Params{QP: qp, PrivateData: []byte("here")})
			t.Want(string(client.Conn.PrivateData()) == "here", "the private data is %q", client.Conn.PrivateData())
			send(client, server)
			send(server, client)
			if qp != nil {
				t.Must(server.Conn.Close())
				send(client, server)
			}
		}
		s.turnedDown(func(request *cm.Request) { t.Must(request.Reject(nil)) })
	})
}

func TestTheDefaultDeviceIsOpenOnlyWhileInUse(tt *testing.T) {
	t := rig.New(tt, rig.SharedMemory)
	var device *verbs.Device
	use := func(t *rig.T) {
		listener, err := cm.Listen(anyPort)
		t.Must(err)
		device = listener.Device()
		s := &service{Listener: listener, t: t, address: listener.Addr().String()}
		client, server := s.works()
		t.Must(listener.Close())
		t.Want(client.Device == device && server.Device == device, "the connection is on another device")
		client.Reaches(server)
	}
	t.Run("first", use)
	t.WantError(rig.ErrOf(device.NewPD()), verbs.ErrClosed)
	descriptors, others := t.Descriptors(), goleak.IgnoreCurrent()
	t.Run("again", use)
	t.Eventually("the descriptors are closed", func() bool { return t.Descriptors() <= descriptors })
	t.Must(goleak.Find(others))
}

func TestAConnectionStaysOnTCPIfEitherEndLacksSharedMemory(tt *testing.T) {
	with, without := rig.New(tt, rig.SharedMemory), rig.New(tt, rig.Network)
	for server, client := range map[*rig.T]*rig.T{with: without, without: with} {
		s := serve(server, cm.SpaceTCP, anyPort)
		s.t, s.client.Device = without, client.Host().Device
		s.works()
	}
}
