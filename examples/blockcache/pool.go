package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/rds"
)

// A pool caches the server's pages, for one goroutine.
type pool struct {
	conn     *rds.Conn
	server   netip.AddrPort
	timeout  time.Duration
	frames   []frame
	requests uint64 // also the ID of the latest
}

type frame struct {
	data         []byte
	page         uint32
	valid, dirty bool
}

func newPool(c *rds.Conn, server netip.AddrPort, frames int, timeout time.Duration) (*pool, error) {
	// Any memory would do, but a server on this host maps this kind and copies with no system call.
	// It stays until the process exits.
	memory, err := rds.Alloc(frames * pageSize)
	if err != nil {
		return nil, err
	}
	p := &pool{conn: c, server: server, timeout: timeout}
	for data := range slices.Chunk(memory, pageSize) {
		p.frames = append(p.frames, frame{data: data})
	}
	return p, nil
}

// get returns the frame that holds a page, until the next call. Whoever changes it sets dirty.
func (p *pool) get(page uint32) (*frame, error) {
	f := &p.frames[int(page)%len(p.frames)]
	if f.valid && f.page == page {
		return f, nil
	}
	if f.dirty {
		if err := p.call(writeBack, f, rds.ReadOnly); err != nil {
			return nil, fmt.Errorf("write back page %d: %w", f.page, err)
		}
	}
	*f = frame{data: f.data, page: page} // a fetch that fails may have written any part of it
	if err := p.call(fetch, f, rds.WriteOnly); err != nil {
		return nil, fmt.Errorf("fetch page %d: %w", page, err)
	}
	f.valid = true
	return f, nil
}

// call opens a frame to the server, for one transfer in one direction.
// Once it returns, with an error or without, the server cannot reach the frame.
func (p *pool) call(k kind, f *frame, access rds.RegionFlags) error {
	if err := p.conn.SetDeadline(time.Now().Add(p.timeout)); err != nil {
		return err
	}
	p.requests++
	request := message{ID: p.requests, Page: f.page, Kind: k}
	cookie, err := p.conn.WriteRegion(request.encode(), p.server, f.data, access|rds.UseOnce)
	if err != nil {
		return err
	}
	if err = p.await(request.ID); err == nil {
		return nil // the transfer is complete, and has used the cookie up
	}
	// A server that is only slow would else put this page over the frame's next one.
	// EBUSY means that it was stopped in the middle of the copy. After any other
	// outcome the cookie is dead: released now, or used up at the last moment.
	for errors.Is(p.conn.Release(cookie), syscall.EBUSY) {
		time.Sleep(10 * time.Millisecond)
	}
	return err
}

// await passes over the late answers to requests that timed out.
func (p *pool) await(id uint64) error {
	buf := make([]byte, 64)
	for {
		n, from, err := p.conn.ReadFromAddrPort(buf)
		if err != nil && !errors.Is(err, rds.ErrTruncated) {
			return err
		}
		switch answer, err := decode(buf[:n]); {
		case err != nil || from != p.server || answer.ID != id:
		case answer.Kind == done:
			return nil
		default:
			return errors.New("the server refused")
		}
	}
}
