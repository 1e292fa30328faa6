package rping

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// messageLen is the length of every Send. The server's say only "go ahead".
const messageLen = 16

// An offer is a client's Send: a buffer for the server to read or to write.
type offer struct {
	addr       uint64
	rkey, size uint32
}

func parseOffer(b [messageLen]byte) (offer, error) {
	be := binary.BigEndian
	o := offer{addr: be.Uint64(b[:]), rkey: be.Uint32(b[8:]), size: be.Uint32(b[12:])}
	if o.size == 0 || o.size > MaxSize {
		return offer{}, fmt.Errorf("it offers a buffer of %d bytes; the range is 1 to %d", o.size, MaxSize)
	}
	return o, nil
}

func (o offer) append(b []byte) []byte {
	be := binary.BigEndian
	return be.AppendUint32(be.AppendUint32(be.AppendUint64(b, o.addr), o.rkey), o.size)
}

// fill writes the data of ping number n: a heading, then the characters from A to z
// round and round, starting one further with each ping, and last a NUL.
func fill(data []byte, n uint64) {
	const characters = 'z' - 'A' + 1
	rest := data[copy(data, fmt.Sprintf("rdma-ping-%d: ", n)):]
	for i := range rest {
		rest[i] = 'A' + byte((n+uint64(i))%characters)
	}
	data[len(data)-1] = 0
}

// text returns what comes before the first NUL.
func text(data []byte) []byte {
	before, _, _ := bytes.Cut(data, []byte{0})
	return before
}

// compare names the first byte of got that differs from want, which is as long.
func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	return fmt.Errorf("data mismatch: byte %d of %d is %#02x instead of %#02x", i, len(want), got[i], want[i])
}
