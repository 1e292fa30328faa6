// Blockcache is a page server and a client with a buffer pool. Datagrams carry only
// requests and answers: the server moves each page by RDMA, straight to or from its frame.
//
//	go run ./examples/blockcache                             # both, in one process
//	go run ./examples/blockcache 127.0.0.1:4000              # serve
//	go run ./examples/blockcache 127.0.0.1:0 127.0.0.1:4000  # be a client
//
// Read pool.go, then server.go. Pages are not locked, so run one client at a time.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os"
	"time"

	"github.com/weft-rdma/weft/rds"
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	switch len(args) {
	case 0:
		c, err := rds.Listen("127.0.0.1:0")
		if err != nil {
			return err
		}
		defer c.Close()
		go func() { _ = serve(c) }() // until c closes
		return runClient("127.0.0.1:0", c.LocalAddrPort())
	case 1:
		c, err := rds.Listen(args[0])
		if err != nil {
			return err
		}
		log.Printf("serving %d pages on %v", pageCount, c.LocalAddr())
		return serve(c)
	case 2:
		server, err := rds.ResolveAddr(args[1])
		if err != nil {
			return err
		}
		return runClient(args[0], server.AddrPort)
	}
	return errors.New("usage: blockcache [OWN-ADDR:PORT [SERVER-ADDR:PORT]]")
}

func runClient(own string, server netip.AddrPort) error {
	const frames, timeout = 16, 5 * time.Second
	c, err := rds.Listen(own)
	if err != nil {
		return err
	}
	p, err := newPool(c, server, frames, timeout)
	if err == nil {
		err = exercise(p)
	}
	if err == nil {
		fmt.Printf("ok: %d pages written and read back through %d frames, in %d transfers\n", pageCount, frames, p.requests)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second) // the server may be gone
	defer cancel()
	return errors.Join(err, c.Shutdown(ctx))
}

// exercise changes more pages than the pool holds, and checks that they come back.
func exercise(p *pool) error {
	stamp := rand.Text() // so that an earlier run's pages cannot pass
	content := func(page uint32) []byte {
		return bytes.Repeat(fmt.Appendf(nil, "%s %4d\n", stamp[:10], page), pageSize/16)
	}
	for page := range uint32(pageCount) {
		f, err := p.get(page)
		if err != nil {
			return err
		}
		copy(f.data, content(page))
		f.dirty = true
	}
	for page := range uint32(pageCount) {
		f, err := p.get(page)
		if err != nil {
			return err
		}
		if !bytes.Equal(f.data, content(page)) {
			return fmt.Errorf("page %d is not what was written", page)
		}
	}
	return nil
}
