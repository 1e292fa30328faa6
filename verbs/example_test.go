package verbs_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"github.com/weft-rdma/weft/verbs"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func get[T any](value T, err error) T {
	check(err)
	return value
}

// A host stands for one process, with a queue pair and some registered memory.
type host struct {
	cq *verbs.CQ
	qp *verbs.QP
	mr *verbs.MR
}

func openHost(t verbs.QPType) (h host, closeAll func()) { return openHostWith(verbs.Config{}, t) }

func openHostWith(config verbs.Config, t verbs.QPType) (h host, closeAll func()) {
	device := get(config.Open(""))
	pd := get(device.NewPD())
	h.cq = get(device.NewCQ(256))
	h.qp = get(pd.NewQP(verbs.QPConfig{Type: t, SendCQ: h.cq}))
	h.mr = get(pd.Register(get(verbs.Alloc(4096)), verbs.LocalWrite|verbs.RemoteAccess|verbs.WindowBind))
	return h, func() {
		check(errors.Join(h.qp.Close(), h.mr.Deregister(), verbs.Free(h.mr.Bytes()), h.cq.Close(), pd.Close(), device.Close()))
	}
}

// connectedHosts swaps endpoints, which two processes would do over any socket.
func connectedHosts() (a, b host, closeAll func()) {
	a, closeA := openHost(verbs.RC)
	b, closeB := openHost(verbs.RC)
	check(a.qp.Connect(b.qp.Endpoint()))
	check(b.qp.Connect(a.qp.Endpoint()))
	return a, b, func() { closeA(); closeB() }
}

// A Send lands in the oldest receive that the peer has posted, and both get a completion.
func Example_send() {
	ctx := context.Background()
	a, b, closeAll := connectedHosts()
	defer closeAll()

	check(b.qp.PostRecv(verbs.RecvWR{ID: 1, SGL: b.mr.SGL(b.mr.Bytes())}))

	n := copy(a.mr.Bytes(), "hello")
	check(a.qp.PostSend(verbs.SendWR{ID: 2, Op: verbs.OpSend, SGL: a.mr.SGL(a.mr.Bytes()[:n])}))
	fmt.Println("sent:", get(a.cq.Next(ctx)).ID)

	wc := get(b.cq.Next(ctx))
	fmt.Printf("received: %d %q\n", wc.ID, b.mr.Bytes()[:wc.Len])
	// Output:
	// sent: 2
	// received: 1 "hello"
}

// With an address and a key, a works on b's memory, and b does nothing at all.
func Example_oneSided() {
	ctx := context.Background()
	a, b, closeAll := connectedHosts()
	defer closeAll()
	addr, key := b.mr.Addr(), b.mr.RKey() // b would send these in a message

	counter, old, copied := binary.NativeEndian.AppendUint64(nil, 40), a.mr.Bytes()[:8], a.mr.Bytes()[8:16]
	check(a.qp.PostSend(
		verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Inline | verbs.Unsignalled, SGL: []verbs.SGE{{Buf: counter}}, RemoteAddr: addr, RKey: key},
		verbs.SendWR{Op: verbs.OpFetchAdd, Flags: verbs.Unsignalled, Operand: 2, SGL: a.mr.SGL(old), RemoteAddr: addr, RKey: key},
		verbs.SendWR{Op: verbs.OpRead, SGL: a.mr.SGL(copied), RemoteAddr: addr, RKey: key},
	))
	get(a.cq.Next(ctx)) // the last completion stands for the whole list
	fmt.Println(binary.NativeEndian.Uint64(old), binary.NativeEndian.Uint64(copied))
	// Output: 40 42
}

// A window lends part of a region for one exchange. The answer itself revokes it.
func Example_window() {
	ctx := context.Background()
	a, b, closeAll := connectedHosts()
	defer closeAll()

	mw := get(b.qp.PD().NewMW(verbs.MWType2))
	defer mw.Close()
	page := b.mr.Bytes()[100:104]
	key := get(b.qp.PostBind(mw, b.mr, verbs.Bind{Flags: verbs.Unsignalled, Buf: page, Access: verbs.RemoteWrite, ZeroBased: true}))
	check(b.qp.PostRecv(verbs.RecvWR{}))

	write := verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Inline | verbs.Unsignalled, SGL: []verbs.SGE{{Buf: []byte("page")}}, RKey: key}
	check(a.qp.PostSend(write, verbs.SendWR{Op: verbs.OpSendInvalidate, Flags: verbs.Unsignalled, RKey: key}))
	get(b.cq.Next(ctx))
	fmt.Printf("%s\n", page)

	check(a.qp.PostSend(write))
	wc, err := a.cq.Next(ctx)
	fmt.Println(wc.Status, errors.Is(err, verbs.StatusRemoteAccess))
	// Output:
	// page
	// remote access error true
}

// A UD queue pair needs no connection. Each message lands GRHLen bytes into its receive.
func Example_datagram() {
	const qkey = 0x1234
	a, closeA := openHost(verbs.UD)
	defer closeA()
	b, closeB := openHost(verbs.UD)
	defer closeB()
	for _, h := range []host{a, b} {
		attr := h.qp.AttrFor(verbs.Endpoint{})
		attr.QKey = qkey
		check(h.qp.BringUp(attr))
	}
	check(b.qp.PostRecv(verbs.RecvWR{SGL: b.mr.SGL(b.mr.Bytes())}))

	to := b.qp.Endpoint()
	ah := get(a.qp.PD().NewAH(verbs.AHAttr{GID: to.GID}))
	defer ah.Close()
	check(a.qp.PostSend(verbs.SendWR{Flags: verbs.Inline, SGL: []verbs.SGE{{Buf: []byte("hello")}}, AH: ah, RemoteQPN: to.QPN, QKey: qkey}))

	wc := get(b.cq.Next(context.Background()))
	fmt.Printf("%q, from a: %v\n", b.mr.Bytes()[verbs.GRHLen:wc.Len], wc.SrcQPN == a.qp.Num())
	// Output: "hello", from a: true
}

// A queue pair that is to fail after two requests does so on every run.
func ExampleFaults() {
	a, closeA := openHostWith(verbs.Config{Faults: verbs.Faults{QPErrorAfter: 2}}, verbs.RC)
	defer closeA()
	b, closeB := openHost(verbs.RC)
	defer closeB()
	check(a.qp.Connect(b.qp.Endpoint()))
	check(b.qp.Connect(a.qp.Endpoint()))

	for range 3 {
		check(a.qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, SGL: a.mr.SGL(a.mr.Bytes()), RemoteAddr: b.mr.Addr(), RKey: b.mr.RKey()}))
		wc, err := a.cq.Next(context.Background())
		fmt.Println(wc.Status, errors.Is(err, verbs.ErrInjected))
	}
	fmt.Println(get(a.qp.PD().Device().NextEvent(context.Background())).Kind)
	// Output:
	// success false
	// success false
	// flushed true
	// QP fatal error
}
