package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"
)

// An endpoint is one end of a Go contender, as the measuring loop sees it.
type endpoint interface {
	// Addr is what the other end passes to Connect.
	Addr() string
	Connect(peer string) error
	// Send is done with p when it returns.
	Send(p []byte) error
	// Recv copies the next message into p, which has the size expected.
	Recv(p []byte) (int, error)
	Close() error
}

// An opener makes an endpoint on the spec's first host.
type opener func(spec) (endpoint, error)

// A loopParty is an endpoint whose traffic is a loop.
type loopParty struct {
	endpoint
	job job
}

func looping(open opener) func(spec) (party, error) {
	return func(s spec) (party, error) {
		if s.Job.Verbs != (verbsJob{}) {
			return nil, errOnlyMessages
		}
		ep, err := open(s)
		return loopParty{ep, s.Job}, err
	}
}

func (p loopParty) Join(peer string) (traffic, error) {
	if err := p.Connect(peer); err != nil {
		return nil, err
	}
	return newLoop(p.endpoint, p.job)
}

func (p loopParty) Echo(buf []byte) error {
	if hub, ok := p.endpoint.(echoer); ok {
		return hub.Echo(buf)
	}
	return errOnePeer
}

// A batcher is an endpoint that can move several messages in a call.
type batcher interface {
	// Batch binds the buffers once, so that the loop converts nothing.
	Batch(bufs [][]byte) batchIO
}

type batchIO interface {
	// Send sends every buffer.
	Send() error
	// Recv fills at least one buffer, each completely, and returns how many.
	Recv() (int, error)
}

// Every message starts with one word: a bit that marks the last message, then
// the lane (the sending goroutine), then its number within that lane.
const (
	headerLen = 8
	lastBit   = 1 << 63
	laneShift = 56
	maxLanes  = 128
)

var le = binary.LittleEndian

// A loop is the traffic of one end. All endpoints share it.
type loop struct {
	ep    endpoint
	job   job
	lanes []*lane
}

// A lane is what one goroutine needs, made before the clock starts.
type lane struct {
	bufs   [][]byte
	batch  batchIO // nil unless the work is batch
	header uint64  // of the next message to send
}

func newLoop(ep endpoint, j job) (*loop, error) {
	l := &loop{ep: ep, job: j}
	for range max(j.Senders, 1) {
		ln := &lane{bufs: newBuffers(1, j.Size)}
		if j.Work == batch {
			b, ok := ep.(batcher)
			if !ok {
				return nil, errors.New("this contender has no batch calls; use -work rate")
			}
			ln.bufs = newBuffers(batchLen, j.Size)
			ln.batch = b.Batch(ln.bufs)
		}
		l.lanes = append(l.lanes, ln)
	}
	return l, nil
}

// newBuffers writes every byte: untouched pages all map the kernel's one zero
// page, which would make copying from them unfairly cheap.
func newBuffers(n, size int) [][]byte {
	bufs := make([][]byte, n)
	for i := range bufs {
		bufs[i] = make([]byte, size)
		for k := range bufs[i] {
			bufs[i][k] = byte(k)
		}
	}
	return bufs
}

func (l *loop) drive(d time.Duration) (uint64, error) {
	if l.job.Work == latency {
		return l.ping(d)
	}
	return l.stream(d)
}

func (l *loop) serve() (uint64, error) {
	if l.job.Work == latency {
		return l.pong()
	}
	return l.sink()
}

// check has nothing left to do, since a loop checks each message as it comes.
func (*loop) check() error { return nil }

func (l *loop) ping(d time.Duration) (uint64, error) {
	ep, buf := l.ep, l.lanes[0].bufs[0]
	var header uint64
	for p := newPacer(d); header&lastBit == 0; {
		stride := p.next()
		if stride == 0 {
			stride, header = 1, header|lastBit
		}
		for range stride {
			le.PutUint64(buf, header)
			if err := ep.Send(buf); err != nil {
				return 0, err
			}
			n, err := ep.Recv(buf)
			if err != nil || n != len(buf) || le.Uint64(buf) != ^header {
				return 0, badMessage(err, buf, n, ^header)
			}
			header++
		}
	}
	return 2 * (header &^ lastBit), nil
}

func (l *loop) pong() (uint64, error) {
	ep, buf := l.ep, l.lanes[0].bufs[0]
	for seq := uint64(0); ; seq++ {
		n, err := ep.Recv(buf)
		header := le.Uint64(buf)
		if err != nil || n != len(buf) || header&^lastBit != seq {
			return 0, badMessage(err, buf, n, seq)
		}
		// Inverted, or a Recv that copied nothing would pass the sender's check.
		le.PutUint64(buf, ^header)
		if err := ep.Send(buf); err != nil {
			return 0, err
		}
		if header&lastBit != 0 {
			return 2 * (seq + 1), nil
		}
	}
}

func (l *loop) stream(d time.Duration) (uint64, error) {
	var wg sync.WaitGroup
	errs := make([]error, len(l.lanes))
	p := newPacer(d)
	for i, ln := range l.lanes {
		ln.header = uint64(i) << laneShift
		if i > 0 {
			wg.Go(func() { errs[i] = ln.send(l.ep, p) })
		}
	}
	first := l.lanes[0]
	errs[0] = first.send(l.ep, p)
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		return 0, err
	}

	le.PutUint64(first.bufs[0], first.header|lastBit)
	if err := l.ep.Send(first.bufs[0]); err != nil {
		return 0, err
	}
	sent := uint64(1)
	for _, ln := range l.lanes {
		sent += ln.header % (1 << laneShift)
	}
	answer := first.bufs[0][:headerLen]
	if _, err := l.ep.Recv(answer); err != nil {
		return 0, err
	}
	if got := le.Uint64(answer); got != sent {
		return 0, fmt.Errorf("sent %d messages, but the receiver counted %d", sent, got)
	}
	return sent, nil
}

func (ln *lane) send(ep endpoint, p pacer) error {
	header, buf := ln.header, ln.bufs[0]
	for stride := p.next(); stride > 0; stride = p.next() {
		if ln.batch == nil {
			for range stride {
				le.PutUint64(buf, header)
				header++
				if err := ep.Send(buf); err != nil {
					return err
				}
			}
			continue
		}
		for range stride {
			for _, b := range ln.bufs {
				le.PutUint64(b, header)
				header++
			}
			if err := ln.batch.Send(); err != nil {
				return err
			}
		}
	}
	ln.header = header
	return nil
}

// sink receives up to the last message, and answers it with the count.
func (l *loop) sink() (uint64, error) {
	var t tally
	var err error
	ln := l.lanes[0]
	if ln.batch == nil {
		err = t.receive(l.ep, ln.bufs[0])
	} else {
		err = t.receiveBatches(ln.batch, ln.bufs)
	}
	if err != nil {
		return 0, err
	}
	var count uint64
	for _, n := range t {
		count += n
	}
	answer := ln.bufs[0][:headerLen]
	le.PutUint64(answer, count)
	return count, l.ep.Send(answer)
}

// A tally counts the messages received in each lane.
type tally [maxLanes]uint64

// count records a message, and returns the header it should have had.
func (t *tally) count(header uint64) (want uint64) {
	i := header >> laneShift % maxLanes
	want = i<<laneShift | t[i]
	t[i]++
	return want
}

func (t *tally) receive(ep endpoint, buf []byte) error {
	for {
		n, err := ep.Recv(buf)
		header := le.Uint64(buf)
		if want := t.count(header); err != nil || n != len(buf) || header&^lastBit != want {
			return badMessage(err, buf, n, want)
		}
		if header&lastBit != 0 {
			return nil
		}
	}
}

func (t *tally) receiveBatches(b batchIO, bufs [][]byte) error {
	for {
		n, err := b.Recv()
		if err != nil {
			return err
		}
		for _, buf := range bufs[:n] {
			header := le.Uint64(buf)
			if want := t.count(header); header&^lastBit != want {
				return badMessage(nil, buf, len(buf), want)
			}
			if header&lastBit != 0 {
				return nil
			}
		}
	}
}

func badMessage(err error, buf []byte, n int, want uint64) error {
	if err != nil {
		return err
	}
	return fmt.Errorf("received %d bytes numbered %#x, want %d bytes numbered %#x", n, le.Uint64(buf), len(buf), want)
}
