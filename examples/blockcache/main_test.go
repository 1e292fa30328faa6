package main

import (
	"bytes"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
)

func TestTheDemonstration(t *testing.T) {
	if err := run(nil); err != nil {
		t.Fatal(err)
	}
}

// overEachTransport gives test a pool of one frame, and what starts its server.
func overEachTransport(t *testing.T, test func(t *testing.T, p *pool, startServer func())) {
	for name, cfg := range map[string]rds.Config{"shm": {}, "tcp": {DisableSharedMemory: true}} {
		t.Run(name, func(t *testing.T) {
			server, serverErr := cfg.Listen("127.0.98.1:0")
			client, clientErr := cfg.Listen("127.0.98.2:0")
			if err := errors.Join(serverErr, clientErr); err != nil {
				t.Fatal(err)
			}
			p, err := newPool(client, server.LocalAddrPort(), 1, time.Minute)
			if err != nil {
				t.Fatal(err)
			}
			served := make(chan error, 1)
			test(t, p, func() { go func() { served <- serve(server) }() })
			if err := client.Close(); err != nil {
				t.Error(err)
			}
			_ = server.Close() // its last transfer may have lost the race with the client's closing
			if err := <-served; !errors.Is(err, net.ErrClosed) {
				t.Errorf("the server ended with %v", err)
			}
		})
	}
}

func TestPagesSurviveEviction(t *testing.T) {
	overEachTransport(t, func(t *testing.T, p *pool, startServer func()) {
		startServer()
		if err := exercise(p); err != nil {
			t.Error(err)
		}
		if _, err := p.get(pageCount); err == nil || !strings.Contains(err.Error(), "refused") {
			t.Errorf("a page past the end: %v", err)
		}
	})
}

func TestALateServerCannotReachAReusedFrame(t *testing.T) {
	overEachTransport(t, func(t *testing.T, p *pool, startServer func()) {
		p.timeout = 200 * time.Millisecond
		if _, err := p.get(1); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("with no server: %v", err)
		}
		f, want := &p.frames[0], bytes.Repeat([]byte{7}, pageSize)
		*f = frame{data: f.data, page: 2, valid: true, dirty: true}
		copy(f.data, want)

		// The server's first act is to Write page 1, which is all zeros, toward that frame.
		p.timeout = time.Minute
		startServer()
		_, evictErr := p.get(3)
		_, fetchErr := p.get(2)
		if err := errors.Join(evictErr, fetchErr); err != nil || !bytes.Equal(f.data, want) {
			t.Errorf("page 2 came back as %x..., %v", f.data[:4], err)
		}
	})
}
