package iwarp

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/sock"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("the error is %v, want one with %q", err, text)
	}
}

func TestWeftPeersExchangeOffers(t *testing.T) {
	for _, revision := range []int{1, 2} {
		l, addr := listen(t)
		asked := provider.Offer{PrivateData: pattern(provider.MaxPrivateData), IRD: 3, ORD: 4}
		answered := provider.Offer{PrivateData: []byte("yes"), IRD: 5, ORD: 2}
		dialled := dialLater(t.Context(), addr, provider.SpaceSDP, revision, asked)
		responder := must(ReadRequest(t.Context(), must(l.AcceptTCP()), provider.SpaceSDP))
		defer responder.Close()
		check(responder.Accept(answered))
		result := await(t, "Dial", dialled)
		initiator := must(result.conn, result.err)
		defer initiator.Close()
		if revision == 1 {
			asked.IRD, asked.ORD, answered.IRD, answered.ORD = NoLimit, NoLimit, NoLimit, NoLimit
		}
		if want := (provider.Peer{Local: addr, Remote: initiator.Peer.Local, Offer: asked}); !reflect.DeepEqual(responder.Peer, want) {
			t.Errorf("revision %d: the responder knows %+v, want %+v", revision, responder.Peer, want)
		}
		if !reflect.DeepEqual(initiator.Peer.Offer, answered) || initiator.Peer.Remote != addr || !initiator.Native || !responder.Native {
			t.Errorf("revision %d: the initiator knows %+v; native: %v and %v", revision, initiator.Peer, initiator.Native, responder.Native)
		}
	}
}

func TestDialAgainstOtherResponders(t *testing.T) {
	for _, c := range []struct {
		name    string
		answer  []byte
		then    []byte // what the initiator sends next
		failure string
	}{
		{"Linux, which echoes the reserved flags", reply("54 02 0004 8002 8001"), fpdus(emptyWrite), ""},
		{"peer to peer", reply("50 02 0004 8002 c001"), fpdus(emptyWrite), ""},
		{"client and server", reply("50 02 0004 0002 0001"), nil, ""},
		{"revision 1", reply("00 01 0000"), nil, ""},
		{"another ready signal", reply("50 02 0004 8002 4001"), fpdus(terminate + "2007 0000"), "ready signal"},
		{"a reject", reply("74 02 0006 0000 0000 6e6f"), nil, "rejected"},
		{"markers", reply("d0 02 0004 0002 0001"), nil, "markers"},
		{"revision 3", reply("50 03 0000"), nil, "revision 3"},
		{"no limits", reply("50 02 0000"), nil, "no IRD"},
		{"too much private data", reply("50 02 0201"), nil, "513 bytes"},
		{"another protocol", []byte("220 \x1b\n"), nil, `does not speak MPA: it sent "220 \x1b\n"`},
		{"half a reply", reply("50 02 0004 00"), nil, "closed the connection"},
	} {
		t.Run(c.name, func(t *testing.T) {
			l, addr := listen(t)
			dialled := dialLater(t.Context(), addr, provider.SpaceTCP, 2, provider.Offer{PrivateData: []byte{9}, IRD: 1, ORD: 2})
			peer := newRaw(t, must(l.AcceptTCP()))
			peer.expect(request("54 02 0005 8001 8002 09"))
			peer.put(c.answer)
			check(peer.CloseWrite())
			result := await(t, "Dial", dialled)
			if c.failure != "" {
				wantError(t, result.err, c.failure)
			} else if must(result.conn, result.err).Close(); result.conn.Native {
				t.Error("the peer was taken for Weft")
			}
			peer.expect(c.then)
			peer.expectEOF()
		})
	}
}

func TestOnlyWeftHasOtherPortSpaces(t *testing.T) {
	for space := provider.SpaceUDP; space <= provider.SpaceIB; space++ {
		l, addr := listen(t)
		dialled := dialLater(t.Context(), addr, space, 1, provider.Offer{})
		peer := newRaw(t, must(l.AcceptTCP()))
		peer.put(append(reply(""), peer.take(20)[16:]...))
		wantError(t, await(t, "Dial", dialled).err, "is not Weft")
	}
}

func TestDialErrorsCanBeToldApart(t *testing.T) {
	l, addr := listen(t)
	dial := func(ctx context.Context, serve func(*net.TCPConn)) error {
		dialled := dialLater(ctx, addr, provider.SpaceTCP, 2, provider.Offer{})
		c := must(l.AcceptTCP())
		defer c.Close()
		serve(c)
		return await(t, "Dial", dialled).err
	}

	var reject *provider.RejectError
	err := dial(t.Context(), func(c *net.TCPConn) { check(must(ReadRequest(t.Context(), c, provider.SpaceTCP)).Reject([]byte("no"))) })
	if !errors.As(err, &reject) || string(reject.PrivateData) != "no" {
		t.Errorf("a reject gave %v", err)
	}

	err = dial(t.Context(), func(c *net.TCPConn) {
		_, err := ReadRequest(t.Context(), c, provider.SpaceIB)
		wantError(t, err, "wants port space TCP, not IB")
	})
	if wantError(t, err, "listens in port space IB, not TCP"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("another port space gave %v", err)
	}

	if err = dial(t.Context(), func(c *net.TCPConn) { c.Close() }); !errors.Is(err, provider.ErrAbandoned) {
		t.Errorf("a hang-up gave %v", err)
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if err = dial(ctx, func(c *net.TCPConn) { raw{c, t}.take(24); cancel() }); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelling gave %v", err)
	}

	// The port of a connected socket is ours, and has no listener.
	bound, _ := connPair(t)
	if _, err = Dial(t.Context(), addr.Addr(), bound.Peer.Local, provider.SpaceTCP, 2, provider.Offer{}); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a closed port gave %v", err)
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	_, addr := listen(t)
	tooMuch := provider.Offer{PrivateData: pattern(provider.MaxPrivateData + 1)}
	wantError(t, (<-dialLater(t.Context(), addr, provider.SpaceTCP, 2, tooMuch)).err, "509 bytes")
	wantError(t, (<-dialLater(t.Context(), addr, provider.SpaceTCP, 3, provider.Offer{})).err, "revision 3")
	wantError(t, (<-dialLater(t.Context(), addr, 4, 2, provider.Offer{})).err, "port space 4")
	_, c, err := rawRequest(t, provider.SpaceTCP, request("40 01 0000"))
	check(err)
	wantError(t, c.Accept(tooMuch), "509 bytes")
	wantError(t, c.WriteHello(nil), "not Weft")
	wantError(t, c.Reject(tooMuch.PrivateData), "509 bytes")
}

func TestReplyFollowsTheRequest(t *testing.T) {
	for _, c := range []struct{ name, request, reply string }{
		{"Linux", "10 02 0004 0001 0001", "50 02 0005 0000 0001 09"},
		{"revision 1", "00 01 0001 07", "40 01 0001 09"},
		{"revision 2, not enhanced", "40 02 0000", "40 02 0001 09"},
		{"no limits", "10 02 0004 3fff 3fff", "50 02 0005 3fff 3fff 09"},
		{"any signal", "10 02 0004 c010 c010", "50 02 0005 8000 8004 09"},
		{"Read or Send", "10 02 0004 c010 4010", "50 02 0005 8001 4004 09"},
		{"Send", "10 02 0004 c010 0010", "50 02 0005 c000 0004 09"},
		{"no signal", "10 02 0004 8010 0010", "50 02 0005 8000 8004 09"},
		{"signals without peer to peer", "10 02 0004 4010 c010", "50 02 0005 0000 0004 09"},
		{"Weft", "54 02 0004 8010 8010", "51 02 0005 8000 8004 09"},
	} {
		t.Run(c.name, func(t *testing.T) {
			peer, conn, err := rawRequest(t, provider.SpaceTCP, request(c.request))
			check(err)
			check(conn.Accept(provider.Offer{PrivateData: []byte{9}, ORD: 4}))
			peer.expect(reply(c.reply))
		})
	}
}

func TestBadRequestsAreTurnedAway(t *testing.T) {
	for _, c := range []struct {
		space         provider.PortSpace
		request, want []byte
		failure       string
	}{
		{provider.SpaceTCP, request("90 02 0004 0001 0001"), reply("70 02 0004 0000 0000"), "markers"},
		{provider.SpaceSDP, request("00 01 0000"), reply("60 01 0000"), "port space"},
		{provider.SpaceSDP, request("45 01 0000"), reply("62 01 0001 02"), "port space"},
		{provider.SpaceTCP, request("00 00 0000"), nil, "revision 0"},
		{provider.SpaceTCP, request("00 01 ffff"), nil, "65535 bytes"},
		{provider.SpaceTCP, []byte("GET /\r\n"), nil, "does not speak MPA"},
	} {
		peer, _, err := rawRequest(t, c.space, c.request)
		wantError(t, err, c.failure)
		wantError(t, err, peer.LocalAddr().String())
		peer.expect(c.want)
		peer.expectEOF()
	}
}

func TestReadRequestEndsWithItsContext(t *testing.T) {
	l, addr := listen(t)
	peer := newRaw(t, must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr))))
	ctx, cancel := context.WithTimeout(t.Context(), 1)
	defer cancel()
	if _, err := ReadRequest(ctx, must(l.AcceptTCP()), provider.SpaceTCP); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a silent peer gave %v", err)
	}
	peer.expectEOF()
}

func TestHelloIsReadAloneAndMustBeOne(t *testing.T) {
	engine := newEngine(t)
	initiator, responder := connPair(t)
	wantError(t, initiator.WriteHello(pattern(257)), "257 bytes")
	check(initiator.WriteHello(pattern(256)))
	a := newEnd(t, engine, initiator)
	a.send(link.Packet{Op: link.Send}, pattern(2))
	if body := must(responder.ReadHello(t.Context())); !bytes.Equal(body, pattern(256)) {
		t.Errorf("the hello is %x", body)
	}
	b := newEnd(t, engine, responder)
	b.Start()
	b.expect(link.Packet{Op: link.Send, Flags: whole}, pattern(2))
	a.detach()

	const note = "414f 00000000 00000004 00000000 00000000"
	damaged := fpdus(note + "01000000 00000000")
	damaged[25]++
	for _, stream := range [][]byte{fpdus(firstSend), fpdus(note + "02000000 00000000"), damaged, {0xFF, 0xFF}} {
		_, c, err := rawRequest(t, provider.SpaceTCP, slices.Concat(request("44 01 0000"), stream))
		check(err)
		if _, err := c.ReadHello(t.Context()); !errors.Is(err, provider.ErrAbandoned) {
			t.Errorf("%x gave %v", stream, err)
		}
	}
}

func TestUnspecifiedAddressChoosesTheFamilies(t *testing.T) {
	for _, addr := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		l := must(Listen(netip.AddrPortFrom(addr, 0)))
		defer l.Close()
		bound := sock.AddrPort(l.Addr())
		if addr.Is4() && !bound.Addr().Is4() {
			t.Errorf("%v became %v", addr, bound)
		}
		must(sock.DialTCP(t.Context(), netip.Addr{}, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), bound.Port()))).Close()
	}
}

func TestRejectLetsAForeignPeerCloseFirst(t *testing.T) {
	peer, conn, err := rawRequest(t, provider.SpaceTCP, request("10 02 0004 0001 0001"))
	check(err)
	start := time.Now()
	check(conn.Reject([]byte{9}))
	peer.expect(reply("70 02 0005 0000 0000 09"))
	peer.expectEOF()
	if waited := time.Since(start); waited < rejectLinger {
		t.Errorf("the connection was closed after %v, while the peer had it open", waited)
	}
}
