package main

import (
	"errors"
	"net"
	"testing"

	"github.com/weft-rdma/weft/cm"
)

func TestEcho(t *testing.T) {
	for _, sharedMemory := range []string{"on", "off"} {
		t.Setenv("WEFT_SHM", sharedMemory)
		l, err := cm.Listen("127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		served := make(chan error)
		go func() { served <- serve(t.Context(), l) }()
		if answer, err := ask(t.Context(), l.Addr().String(), "hello"); answer != "hello" || err != nil {
			t.Errorf("with WEFT_SHM=%s the answer is %q, %v", sharedMemory, answer, err)
		}
		l.Close()
		if err := <-served; !errors.Is(err, net.ErrClosed) {
			t.Errorf("the server ended with %v", err)
		}
	}
}
