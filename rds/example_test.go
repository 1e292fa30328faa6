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
