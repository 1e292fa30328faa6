package main

import (
	"errors"
	"net"
	"testing"

	"github.com/weft-rdma/weft/rds"
)

func TestTheClientGetsItsTextBack(t *testing.T) {
	server, serverErr := rds.Listen("127.0.0.1:0")
	client, clientErr := rds.Listen("127.0.0.1:0")
	if err := errors.Join(serverErr, clientErr); err != nil {
		t.Fatal(err)
	}
	served := make(chan error)
	go func() { served <- serve(server) }()
	if answer, err := ask(client, server.LocalAddr().String(), "hi"); answer != "hi" || err != nil {
		t.Errorf("got %q, %v", answer, err)
	}
	if err := errors.Join(client.Close(), server.Close()); err != nil || !errors.Is(<-served, net.ErrClosed) {
		t.Errorf("closing: %v", err)
	}
}
