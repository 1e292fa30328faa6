// Echo is an RDS server that returns every datagram to its sender, and its client.
//
//	go run ./examples/echo 127.0.0.1:4000                 # serve
//	go run ./examples/echo 127.0.0.1:0 127.0.0.1:4000 hi  # ask, in either order
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/weft-rdma/weft/rds"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 && len(os.Args) != 4 {
		log.Fatal("usage: echo OWN-ADDR:PORT [SERVER-ADDR:PORT TEXT]")
	}
	c, err := rds.Listen(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	if len(os.Args) == 2 {
		log.Fatal(serve(c))
	}
	answer, err := ask(c, os.Args[2], os.Args[3])
	if err := errors.Join(err, c.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q\n", answer)
}

// serve answers any number of clients from one socket and one goroutine.
func serve(c *rds.Conn) error {
	buf := make([]byte, rds.MaxDatagram)
	for {
		n, client, err := c.ReadFromAddrPort(buf)
		if err != nil {
			return err
		}
		// TryWrite, so that a client that does not read cannot hold up the others.
		if _, err := c.TryWrite(buf[:n], client); err != nil {
			log.Print(err)
		}
	}
}

func ask(c *rds.Conn, server, text string) (string, error) {
	addr, err := rds.ResolveAddr(server)
	if err != nil {
		return "", err
	}
	if err := c.SetDeadline(time.Now().Add(30 * time.Second)); err != nil {
		return "", err
	}
	if _, err := c.WriteTo([]byte(text), addr); err != nil {
		return "", err
	}
	buf := make([]byte, rds.MaxDatagram)
	n, _, err := c.ReadFrom(buf)
	return string(buf[:n]), err
}
