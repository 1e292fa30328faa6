package rds_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/rds"
)

func Example() {
	server, err := rds.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	client, err := rds.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}

	if _, err := client.WriteTo([]byte("hello"), server.LocalAddr()); err != nil {
		log.Fatal(err)
	}
	buf := make([]byte, rds.MaxDatagram)
	n, from, err := server.ReadFrom(buf)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s, from the client: %v\n", buf[:n], from == client.LocalAddr())

	// Close waits for delivery, and says what did not arrive.
	fmt.Println(client.Close(), server.Close())
	// Output:
	// hello, from the client: true
	// <nil> <nil>
}

// A client lends a buffer, and a server fills it.
func ExampleConn_RDMA() {
	server, err := rds.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	client, err := rds.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}

	page := make([]byte, 13)
	if _, err := client.WriteRegion([]byte("page 7"), server.LocalAddrPort(), page, rds.WriteOnly|rds.UseOnce); err != nil {
		log.Fatal(err)
	}

	buf := make([]byte, 64)
	n, from, cookie, err := server.ReadCookie(buf)
	if err != nil {
		log.Fatal(err)
	}
	fill := rds.Transfer{Op: rds.OpWrite, Cookie: cookie, Local: [][]byte{[]byte("all of "), buf[:n]}}
	if err := server.RDMA(&fill, []byte("done"), from); err != nil {
		log.Fatal(err)
	}

	// Once the ACK is here, so is the data.
	if n, _, err = client.ReadFrom(buf); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s: %s\n", buf[:n], page)
	fmt.Println(server.Close(), client.Close())
	// Output:
	// done: all of page 7
	// <nil> <nil>
}

func ExampleConn_WaitCompletions() {
	c, err := rds.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	self, counter := c.LocalAddrPort(), make([]byte, 8)
	cookie, err := c.WriteRegion(nil, self, counter, 0)
	if err != nil {
		log.Fatal(err)
	}

	done := make([]rds.Completion, 1)
	for token, offset := range []uint64{0, 0, 8} {
		add := rds.Transfer{Op: rds.OpFetchAdd, Cookie: cookie, Offset: offset, Add: 5, Silent: true, Notify: rds.NotifyAll, Token: uint64(token)}
		if err := c.RDMA(&add, nil, self); err != nil {
			log.Fatal(err)
		}
		if _, err := c.WaitCompletions(context.Background(), done); err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%d: %v, was %d, out of range: %v\n", done[0].Token, done[0].Status, done[0].Old, errors.Is(done[0].Err, rds.ErrOutOfRange))
	}
	fmt.Println(c.Close())
	// Output:
	// 0: success, was 0, out of range: false
	// 1: success, was 5, out of range: false
	// 2: remote error, was 0, out of range: true
	// <nil>
}

func ExampleConn_PeerEvents() {
	// Events are about TCP peers, which two addresses of one host are only if told to be.
	config := rds.Config{DisableSharedMemory: true, Timeout: time.Second}
	c, err := config.Listen("127.0.77.1:0")
	if err != nil {
		log.Fatal(err)
	}
	peer, err := config.ListenNode("127.0.77.2")
	if err != nil {
		log.Fatal(err)
	}

	events := c.PeerEvents(context.Background())
	if _, err := c.Ping(context.Background(), peer.Addr()); err != nil {
		log.Fatal(err)
	}
	for e := range events { // until c closes
		fmt.Println(e.Peer, e.Kind)
		switch e.Kind {
		case rds.PeerUp:
			peer.Close()
		case rds.PeerLost:
			c.Close()
		}
	}
	// Output:
	// 127.0.77.2 up
	// 127.0.77.2 lost
}

func ExampleDeliveryError() {
	c, err := rds.Config{Timeout: 100 * time.Millisecond}.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	nobody := netip.MustParseAddrPort("127.0.0.1:9")
	_, err = c.WriteToAddrPort([]byte("anyone there?"), nobody)
	if err == nil {
		err = c.Flush(context.Background())
	}
	if report, ok := errors.AsType[*rds.DeliveryError](err); ok {
		fmt.Println(report)
	}
	// Output: datagrams to 127.0.0.1:9: 1 not delivered, 0 in doubt: gave up after 100ms: no socket is bound to that port
}

func ExampleConn_WaitCleared() {
	slow, err := rds.Config{ReceiveBuffer: 64 << 10}.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	c, err := rds.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	defer slow.Close()

	dst, page := slow.LocalAddrPort(), make([]byte, 8<<10)
	for err == nil || errors.Is(err, syscall.EAGAIN) {
		_, err = c.TryWrite(page, dst)
	}
	fmt.Println("congested:", errors.Is(err, syscall.ENOBUFS))

	go func() {
		buf := make([]byte, rds.MaxDatagram)
		for err := error(nil); err == nil; {
			_, _, err = slow.ReadFrom(buf)
		}
	}()
	cleared, err := c.WaitCleared(context.Background(), rds.AllPortGroups)
	fmt.Println("cleared:", cleared == rds.PortGroup(dst.Port()), err)
	// Output:
	// congested: true
	// cleared: true <nil>
}
