package main

import (
	"encoding/binary"
	"errors"
)

// A baseEnd is what the parties with loops of their own have in common: things to
// close, and a plain TCP connection to the other end. That carries what the two
// must know of each other, and lets one block outside the library under test.
type baseEnd struct {
	netEnd
	holdings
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

func (e *baseEnd) Close() error { return errors.Join(e.release(), e.netEnd.Close()) }
