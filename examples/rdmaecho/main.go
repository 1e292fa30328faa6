// Command rdmaecho is an echo server and its client, on packages cm and verbs.
//
//	rdmaecho :7471                  # serves
//	rdmaecho 127.0.0.1:7471 hello   # prints hello
package main

import (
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
	for wc := (verbs.WC{}); err == nil; wc, err = conn.CQ.Next(ctx) {
		if wc.Op == verbs.OpRecv {
			err = conn.QP.PostSend(verbs.SendWR{SGL: mr.SGL(mr.Bytes()[:wc.Len])})
		} else { // the buffer is free
			err = conn.QP.PostRecv(verbs.RecvWR{SGL: mr.SGL(mr.Bytes())})
		}
		if err != nil {
			break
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
	mr, err := conn.Register([]byte(text+text), verbs.LocalWrite)
	if err != nil {
		return "", err
	}
	request, answer := mr.Bytes()[:len(text)], mr.Bytes()[len(text):]
	clear(answer)
	if err = conn.QP.PostRecv(verbs.RecvWR{SGL: mr.SGL(answer)}); err == nil {
		err = conn.QP.PostSend(verbs.SendWR{SGL: mr.SGL(request), Flags: verbs.Unsignalled})
	}
	if err == nil {
		_, err = conn.CQ.Next(ctx)
	}
	return string(answer), err
}

func main() {
	ctx := context.Background()
	var err error
	switch len(os.Args) {
	case 2:
		var l *cm.Listener
		if l, err = cm.Listen(os.Args[1]); err == nil {
			err = serve(ctx, l)
		}
	case 3:
		var answer string
		if answer, err = ask(ctx, os.Args[1], os.Args[2]); err == nil {
			fmt.Println(answer)
			return
		}
	default:
		log.Fatal("usage: rdmaecho ADDRESS [TEXT]")
	}
	log.Fatal(err)
}
