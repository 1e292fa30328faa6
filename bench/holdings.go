package main

import (
	"errors"
	"os"
	"slices"

	"github.com/weft-rdma/weft/verbs"
)

// holdings are an end's orders, and what it must give back when it closes.
type holdings struct {
	spec spec
	undo []func() error // what release does, last first
}

func (h *holdings) onClose(undo func() error) { h.undo = append(h.undo, undo) }

// buffer returns memory that lasts until release, and shares no cache line with other data.
func (h *holdings) buffer(size int) ([]byte, error) {
	padded := max(size, os.Getpagesize())
	if !h.spec.Job.Verbs.Alloc {
		return make([]byte, padded)[:size], nil
	}
	buf, err := verbs.Alloc(padded) // rds.Alloc is the same allocator
	if err != nil {
		return nil, err
	}
	h.onClose(func() error { return verbs.Free(buf) })
	return buf[:size], nil
}

func (h *holdings) release() (err error) {
	for _, undo := range slices.Backward(h.undo) {
		err = errors.Join(err, undo())
	}
	return err
}
