package main

import (
	"fmt"
	"time"
)

// A fetch is a request that holds its number, and the transfer that answers it.
// The client is the sending end. It ends a run with a request that has lastBit,
// which the server answers with its count, and there the clock stops.

// A fetchClient has many fetches outstanding from one goroutine.
type fetchClient interface {
	request(n uint64) error
	// await returns once fetch n, the oldest, is complete and checked.
	await(n uint64) error
	// finish ends the run, and returns the server's count.
	finish() (uint64, error)
}

// A fetchServer answers requests in order, from one goroutine.
type fetchServer interface {
	// next returns the next request's number.
	next() (uint64, error)
	respond(n uint64) error
	// report sends the count, once every transfer is complete and checked.
	report(count uint64) error
}

// A fetchLoop is the traffic of such a client or server.
type fetchLoop struct {
	*pool
	client      fetchClient
	server      fetchServer
	outstanding uint64
	total       uint64 // fetches in earlier runs, which the numbers go on from
}

func (l *fetchLoop) drive(d time.Duration) (uint64, error) {
	asked, done := l.total, l.total
	awaitAllBut := func(left uint64) error {
		for ; asked-done > left; done++ {
			if err := l.client.await(done); err != nil {
				return err
			}
		}
		return nil
	}
	err := repeatFor(d, func(n int) error {
		for range n {
			if err := l.client.request(asked); err != nil {
				return err
			}
			asked++
			if err := awaitAllBut(l.outstanding - 1); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	if err := awaitAllBut(0); err != nil {
		return 0, err
	}
	count := done - l.total
	l.total = done
	return agree(count, l.client.finish)
}

// agree ends a run of count requests, and checks that the server has the same count.
func agree(count uint64, finish func() (uint64, error)) (uint64, error) {
	served, err := finish()
	if err == nil && served != count {
		err = fmt.Errorf("made %d requests, but the server counted %d", count, served)
	}
	return count, err
}

func (l *fetchLoop) serve() (uint64, error) {
	for count := uint64(0); ; count++ {
		n, err := l.server.next()
		switch {
		case err != nil:
			return 0, err
		case n == lastBit:
			return count, l.server.report(count)
		case n != l.total:
			return 0, fmt.Errorf("received request %d, want %d", n, l.total)
		}
		if err := l.server.respond(n); err != nil {
			return 0, err
		}
		l.total++
	}
}

// words carries requests and counts, each a message of one word, over an endpoint.
type words struct {
	ep  endpoint
	buf [wordLen]byte
}

// encode returns a message that lasts until the next call of any method.
func (w *words) encode(word uint64) []byte {
	le.PutUint64(w.buf[:], word)
	return w.buf[:]
}

// decode takes the results of a read into buf.
func (w *words) decode(n int, err error) (uint64, error) {
	if err == nil && n != wordLen {
		err = fmt.Errorf("received %d bytes, want %d", n, wordLen)
	}
	return le.Uint64(w.buf[:]), err
}

func (w *words) send(word uint64) error { return w.ep.Send(w.encode(word)) }
func (w *words) next() (uint64, error)  { return w.decode(w.ep.Recv(w.buf[:])) }

func (w *words) finish() (uint64, error) {
	if err := w.send(lastBit); err != nil {
		return 0, err
	}
	return w.next()
}
