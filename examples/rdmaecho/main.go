// Command rdmaecho is an echo server (rdmaecho :7471) and its client (rdmaecho HOST:7471 TEXT).
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

func serve(ctx context.Context, l *cm.Listener) error {
	for {
		conn, err := l.Accept(ctx, cm.Params{})
		if err != nil {
			return err
		}
		go func() { log.Print(echo(ctx, conn)) }()
	}
}

func echo(ctx context.Context, conn *cm.Conn) error {
	defer conn.Close()
	mr, err := conn.Register(make([]byte, 4096), verbs.LocalWrite)
	for wc := (verbs.WC{}); err == nil; {
		if wc.Op == verbs.OpRecv {
			err = conn.QP.PostSend(verbs.SendWR{SGL: mr.SGL(mr.Bytes()[:wc.Len])})
		} else { // at the start, and once the answer has left the buffer
			err = conn.QP.PostRecv(verbs.RecvWR{SGL: mr.SGL(mr.Bytes())})
		}
		if err == nil {
			wc, err = conn.CQ.Next(ctx)
		}
	}
	return err
}

func ask(ctx context.Context, address, text string) (string, error) {
	conn, err := cm.Dial(ctx, address, cm.Params{})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	mr, err := conn.Register(append([]byte(text), make([]byte, len(text))...), verbs.LocalWrite)
	if err != nil {
		return "", err
	}
	request, answer := mr.Bytes()[:len(text)], mr.Bytes()[len(text):]
	if err = cmp.Or(conn.QP.PostRecv(verbs.RecvWR{SGL: mr.SGL(answer)}),
		conn.QP.PostSend(verbs.SendWR{SGL: mr.SGL(request), Flags: verbs.Unsignalled})); err == nil {
		_, err = conn.CQ.Next(ctx)
	}
	return string(answer), err
}

func main() {
	switch ctx := context.Background(); len(os.Args) {
	case 2:
		l, err := cm.Listen(os.Args[1])
		if err == nil {
			err = serve(ctx, l)
		}
		log.Fatal(err)
	case 3:
		answer, err := ask(ctx, os.Args[1], os.Args[2])
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(answer)
	default:
		log.Fatal("usage: rdmaecho ADDRESS [TEXT]")
	}
}
