package main

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"

	"github.com/weft-rdma/weft/verbs"
)

// A baseEnd is what the parties with loops of their own have in common: things to
// close, and a plain TCP connection to the other end. That carries what the two
// must know of each other, and lets one block outside the library under test.
type baseEnd struct {
	netEnd
	spec spec
	undo []func() error // what Close does, last first
}

func (e *baseEnd) open(s spec) error {
	e.spec = s
	return e.listen(s.Hosts[0], s.Sender)
}

// tell sends a value of fixed size, for the other end to hear.
func (e *baseEnd) tell(v any) error { return binary.Write(e.conn, le, v) }
func (e *baseEnd) hear(v any) error { return binary.Read(e.conn, le, v) }

// swap returns once the other end has called it too.
func (e *baseEnd) swap(ours, theirs any) error {
	if err := e.tell(ours); err != nil {
		return err
	}
	return e.hear(theirs)
}

// awaitCount is all that a passive end does: it blocks until it is told how many messages a run had.
func (e *baseEnd) awaitCount() (count uint64, err error) {
	err = e.hear(&count)
	return count, err
}

func (e *baseEnd) onClose(undo func() error) { e.undo = append(e.undo, undo) }

// buffer returns memory that lasts until Close, and shares no cache line with other data.
func (e *baseEnd) buffer(size int) ([]byte, error) {
	padded := max(size, os.Getpagesize())
	if !e.spec.Job.Verbs.Alloc {
		return make([]byte, padded)[:size], nil
	}
	buf, err := verbs.Alloc(padded)
	if err != nil {
		return nil, err
	}
	e.onClose(func() error { return verbs.Free(buf) })
	return buf[:size], nil
}

func (e *baseEnd) Close() (err error) {
	for _, undo := range slices.Backward(e.undo) {
		err = errors.Join(err, undo())
	}
	return errors.Join(err, e.netEnd.Close())
}
