package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
)

// A grpcFetchEnd fetches pages by gRPC: on one stream, or with a unary call for
// each. Its server lends gRPC the pages, which saves a copy.
type grpcFetchEnd struct {
	holdings
	*grpcEnd
	pool *pool
}

func newGRPCFetchEnd(s spec) (e grpcFetchEnd, err error) {
	if s.Job.Work != rate || s.Job.Verbs.Op != "" && s.Job.Verbs.Op != opWrite {
		return e, errors.New("gRPC only fetches pages; use -work rate, and leave out -op")
	}
	if err := s.Job.checkFetch(); err != nil {
		return e, err
	}
	e.spec = s
	if e.grpcEnd, err = newGRPCEnd(s); err != nil {
		return e, err
	}
	if s.Job.Transport == shm {
		e.network = "unix"
	}
	e.pool, err = newPool(s.Job, s.Sender, e.buffer)
	return e, err
}

func (e *grpcFetchEnd) Close() error { return errors.Join(e.grpcEnd.Close(), e.release()) }

// arrived checks the answer to fetch n, which had size bytes.
func (e *grpcFetchEnd) arrived(n uint64, size int) error {
	if size != e.spec.Job.Size {
		return fmt.Errorf("received a page of %d bytes, want %d", size, e.spec.Job.Size)
	}
	return e.pool.arrived(n)
}

// A grpcStreamFetcher has its requests and pages on one bidirectional stream.
type grpcStreamFetcher struct {
	grpcFetchEnd
	words
}

func openGRPCStream(s spec) (party, error) {
	e, err := newGRPCFetchEnd(s)
	if err != nil {
		return nil, err
	}
	return &grpcStreamFetcher{e, words{ep: e.grpcEnd}}, e.listenForStream()
}

func (f *grpcStreamFetcher) Join(peer string) (traffic, error) {
	return &fetchLoop{pool: f.pool, client: f, server: f, outstanding: uint64(f.spec.Job.outstanding())}, f.Connect(peer)
}

func (f *grpcStreamFetcher) request(n uint64) error    { return f.send(n) }
func (f *grpcStreamFetcher) report(count uint64) error { return f.send(count) }

func (f *grpcStreamFetcher) await(n uint64) error {
	size, err := f.Recv(f.pool.at(n))
	if err != nil {
		return err
	}
	return f.arrived(n, size)
}

func (f *grpcStreamFetcher) respond(n uint64) error {
	f.out = rawMessage{buf: f.pool.at(n), constant: true}
	return f.stream.SendMsg(&f.out)
}

// A grpcUnaryFetcher has a goroutine at the client for each fetch outstanding.
type grpcUnaryFetcher struct {
	grpcFetchEnd
	callers []*unaryCaller

	served atomic.Uint64 // in this run
	ended  chan uint64   // gets each run's count
}

// A unaryCaller makes the fetches whose numbers are its own, modulo the number of callers.
type unaryCaller struct {
	conn           *grpc.ClientConn
	next           uint64
	words          words
	request, reply rawMessage
}

func openGRPCUnary(s spec) (party, error) {
	e, err := newGRPCFetchEnd(s)
	if err != nil {
		return nil, err
	}
	f := &grpcUnaryFetcher{grpcFetchEnd: e, ended: make(chan uint64, 1)}
	if s.Sender {
		return f, nil
	}
	service := grpc.ServiceDesc{Methods: []grpc.MethodDesc{{MethodName: "Fetch", Handler: f.handle}}}
	// Without workers, each call would start a goroutine and grow its stack.
	return f, f.listen(service, grpc.NumStreamWorkers(uint32(s.Job.outstanding())))
}

func (f *grpcUnaryFetcher) Join(peer string) (traffic, error) {
	if !f.spec.Sender {
		return f, nil
	}
	conn, err := f.dial(peer)
	for i := range f.spec.Job.outstanding() {
		f.callers = append(f.callers, &unaryCaller{conn: conn, next: uint64(i)})
	}
	return f, err
}

//nolint:revive // gRPC sets the order of the arguments
func (f *grpcUnaryFetcher) handle(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
	var w words
	m := &rawMessage{buf: w.buf[:]}
	err := decode(m)
	n, err := w.decode(m.n, err)
	if err != nil {
		return nil, err
	}
	if n == lastBit {
		count := f.served.Swap(0)
		f.ended <- count
		m.buf = w.encode(count)
		return m, nil
	}
	f.served.Add(1)
	m.buf, m.constant = f.pool.at(n), true
	return m, nil
}

func (c *unaryCaller) call(word uint64, reply []byte) (int, error) {
	c.request.buf, c.reply.buf = c.words.encode(word), reply
	err := c.conn.Invoke(context.Background(), "/bench/Fetch", &c.request, &c.reply)
	return c.reply.n, err
}

func (c *unaryCaller) finish() (uint64, error) {
	return c.words.decode(c.call(lastBit, c.words.buf[:]))
}

func (f *grpcUnaryFetcher) drive(d time.Duration) (uint64, error) {
	var wg sync.WaitGroup
	var total atomic.Uint64
	errs := make([]error, len(f.callers))
	end := time.Now().Add(d)
	for i, c := range f.callers {
		wg.Go(func() {
			errs[i] = repeatFor(time.Until(end), func(n int) error {
				total.Add(uint64(n))
				return f.fetch(c, n)
			})
		})
	}
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		return 0, err
	}
	return agree(total.Load(), f.callers[0].finish)
}

func (f *grpcUnaryFetcher) fetch(c *unaryCaller, count int) error {
	for range count {
		size, err := c.call(c.next, f.pool.at(c.next))
		if err != nil {
			return err
		}
		if err := f.arrived(c.next, size); err != nil {
			return err
		}
		c.next += uint64(len(f.callers))
	}
	return nil
}

func (f *grpcUnaryFetcher) serve() (uint64, error) { return <-f.ended, nil }
func (f *grpcUnaryFetcher) check() error           { return f.pool.check() }
