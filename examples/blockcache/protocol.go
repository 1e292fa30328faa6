package main

import (
	"encoding/binary"
	"fmt"
)

const (
	pageSize  = 8 << 10
	pageCount = 256
)

// A kind says what a message asks or answers.
type kind uint8

const (
	fetch     kind = iota + 1 // Write the page through this cookie
	writeBack                 // Read the page through this cookie
	done
	refused
)

// A message is a request, or the answer that repeats its ID.
type message struct {
	ID   uint64
	Page uint32
	Kind kind
}

func (m message) encode() []byte {
	b, _ := binary.Append(nil, binary.BigEndian, m) // cannot fail: the fields have fixed sizes
	return b
}

func (m message) answer(k kind) []byte { return message{m.ID, m.Page, k}.encode() }

func decode(b []byte) (m message, err error) {
	if n, err := binary.Decode(b, binary.BigEndian, &m); err != nil || n != len(b) {
		return m, fmt.Errorf("%d bytes are not a message", len(b))
	}
	return m, nil
}
