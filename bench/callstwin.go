package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/verbs"
)

// This file is the twin of dropin/calls.c, which describes the work. Change both together.

const callsPerBatch = 64

// A callLoop is a queue pair that sends to another of the same process.
type callLoop struct {
	sender, receiver *verbs.QP
	sent, received   *verbs.CQ
	send             []verbs.SendWR
	recv             []verbs.RecvWR
	wc               [1]verbs.WC
	size             int
	messages         int
}

func runCalls(s spec) error {
	device, err := verbs.Open("")
	if err != nil {
		return err
	}
	r, err := timeCalls(device, s.Job)
	if err != nil {
		return err
	}
	fmt.Println("timed", r.calls, r.nanoseconds, r.messages)
	return nil // the process's end closes the device, as in the twin
}

func timeCalls(device *verbs.Device, j job) (callsResult, error) {
	l, err := newCallLoop(device, j.Size)
	if err != nil {
		return callsResult{}, err
	}
	if _, err := l.batch(callPostSend); err != nil {
		return callsResult{}, err
	}
	if _, err := l.run(j.Call, j.warmup()); err != nil {
		return callsResult{}, err
	}
	return l.run(j.Call, j.Duration)
}

func newCallLoop(device *verbs.Device, size int) (*callLoop, error) {
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	buf := make([]byte, 2*size)
	mr, err := pd.Register(buf, verbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	newEnd := func() (*verbs.QP, *verbs.CQ, error) {
		cq, err := device.NewCQ(4 * callsPerBatch)
		if err != nil {
			return nil, nil, err
		}
		qp, err := pd.NewQP(verbs.QPConfig{SendCQ: cq, Cap: verbs.QPCap{SendWR: 2 * callsPerBatch, RecvWR: 2 * callsPerBatch, SendSGE: 1, RecvSGE: 1}})
		return qp, cq, err
	}
	l := &callLoop{size: size, send: []verbs.SendWR{{SGL: mr.SGL(buf[:size])}}, recv: []verbs.RecvWR{{SGL: mr.SGL(buf[size:])}}}
	if l.sender, l.sent, err = newEnd(); err != nil {
		return nil, err
	}
	if l.receiver, l.received, err = newEnd(); err != nil {
		return nil, err
	}
	return l, errors.Join(l.sender.Connect(l.receiver.Endpoint()), l.receiver.Connect(l.sender.Endpoint()))
}

func (l *callLoop) run(c call, d time.Duration) (r callsResult, err error) {
	for start := time.Now(); time.Since(start) < d; {
		took, err := l.batch(c)
		if err != nil {
			return r, err
		}
		r.calls += callsPerBatch
		r.nanoseconds += int(took)
	}
	r.messages = l.messages
	return r, nil
}

// batch returns the time of callsPerBatch calls.
func (l *callLoop) batch(c call) (took time.Duration, err error) {
	steps, timed := []func() error{l.postRecvs, l.postSends, l.awaitSends, l.takeReceives}, 0
	switch c {
	case callPollEmpty, callStartPollEmpty:
		steps = []func() error{l.pollEmpty}
	case callPostSend, callWrSend:
		timed = 1
	case callPollOne, callStartPollOne:
		timed = 3
	}
	for i, step := range steps {
		start := time.Since(callsEpoch)
		if err := step(); err != nil {
			return 0, err
		}
		if i == timed {
			took = time.Since(callsEpoch) - start
		}
	}
	return took, nil
}

// callsEpoch lets time.Since read one clock, as the twin does, where time.Now reads two.
var callsEpoch = time.Now()

func (l *callLoop) postRecvs() error {
	for range callsPerBatch {
		if err := l.receiver.PostRecv(l.recv...); err != nil {
			return err
		}
	}
	return nil
}

func (l *callLoop) postSends() error {
	for range callsPerBatch {
		if err := l.sender.PostSend(l.send...); err != nil {
			return err
		}
	}
	l.messages += callsPerBatch
	return nil
}

// poll takes one completion, if there is one.
func (l *callLoop) poll(cq *verbs.CQ) (bool, error) {
	n, err := cq.Poll(l.wc[:])
	if n == 0 {
		return false, err
	}
	return true, l.wc[0].Err
}

func (l *callLoop) awaitSends() error {
	for left := callsPerBatch; left > 0; {
		found, err := l.poll(l.sent)
		if err != nil {
			return err
		}
		if found {
			left--
		}
	}
	return nil
}

func (l *callLoop) takeReceives() error {
	for range callsPerBatch {
		if found, err := l.poll(l.received); err != nil || !found || int(l.wc[0].Len) != l.size {
			return errors.Join(errors.New("a completed Send has no receive of its length"), err)
		}
	}
	return nil
}

func (l *callLoop) pollEmpty() error {
	for range callsPerBatch {
		if found, err := l.poll(l.received); err != nil || found {
			return errors.Join(errors.New("an empty queue did not poll as empty"), err)
		}
	}
	return nil
}
