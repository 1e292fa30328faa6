package pingpong

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"

	"github.com/weft-rdma/weft/verbs"
)

// On the control connection the client sends its records, the server answers with
// its own, and the client ends with done. Each is text with a NUL at its end.
const (
	recordLen = len("0000:000000:000000:") + 2*len(verbs.GID{}) + 1
	done      = "done\x00"

	// sharedRecords is how many records the SRQ tool always sends. Those it has no queue pair for are zero.
	sharedRecords = 256
)

var recordSyntax = regexp.MustCompile(`(?i)^([0-9a-f]{4}):([0-9a-f]{6}):([0-9a-f]{6}):([0-9a-f]{32})\x00$`)

func appendRecord(b []byte, e verbs.Endpoint) []byte {
	return fmt.Appendf(b, "%04x:%06x:%06x:%x\x00", e.LID, e.QPN, e.PSN, e.GID[:])
}

func parseRecord(b []byte) (verbs.Endpoint, error) {
	fields := recordSyntax.FindSubmatch(b)
	if fields == nil {
		return verbs.Endpoint{}, fmt.Errorf("it sent %q, which is not a pingpong's LID:QPN:PSN:GID", b)
	}
	// The syntax leaves no room for an error.
	number := func(digits []byte) uint64 { n, _ := strconv.ParseUint(string(digits), 16, 32); return n }
	e := verbs.Endpoint{LID: uint16(number(fields[1])), QPN: uint32(number(fields[2])), PSN: uint32(number(fields[3]))}
	_, _ = hex.Decode(e.GID[:], fields[4])
	return e, nil
}

// writeRecords sends count records, of which the first are the endpoints.
func writeRecords(w io.Writer, endpoints []verbs.Endpoint, count int) error {
	padded := make([]verbs.Endpoint, count)
	copy(padded, endpoints)
	var message []byte
	for _, e := range padded {
		message = appendRecord(message, e)
	}
	_, err := w.Write(message)
	return err
}

// readRecords reads count records, and returns those that name a queue pair.
func readRecords(r io.Reader, count int) (endpoints []verbs.Endpoint, err error) {
	record := make([]byte, recordLen)
	for range count {
		if _, err := io.ReadFull(r, record); err != nil {
			return nil, err
		}
		e, err := parseRecord(record)
		if err != nil {
			return nil, err
		}
		if e.QPN != 0 {
			endpoints = append(endpoints, e)
		}
	}
	return endpoints, nil
}

func readDone(r io.Reader) error {
	word := make([]byte, len(done))
	if _, err := io.ReadFull(r, word); err != nil {
		return err
	}
	if string(word) != done {
		return errors.New("it did not end with \"done\"")
	}
	return nil
}

// swapAsClient runs the client's half of the exchange.
func swapAsClient(rw io.ReadWriter, local []verbs.Endpoint, count int) ([]verbs.Endpoint, error) {
	if err := writeRecords(rw, local, count); err != nil {
		return nil, err
	}
	remote, err := readRecords(rw, count)
	if err != nil {
		return nil, err
	}
	_, err = io.WriteString(rw, done)
	return remote, err
}

// swapAsServer runs the server's half. The client sends as soon as it has the
// answer, so getReady is called before that.
func swapAsServer(rw io.ReadWriter, local []verbs.Endpoint, count int, getReady func(remote []verbs.Endpoint)) error {
	remote, err := readRecords(rw, count)
	if err != nil {
		return err
	}
	getReady(remote)
	if err := writeRecords(rw, local, count); err != nil {
		return err
	}
	return readDone(rw)
}
