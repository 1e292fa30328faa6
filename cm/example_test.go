package cm_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// publish lets one client read text. The acceptance carries the key and the length.
func publish(ctx context.Context, l *cm.Listener, text string) error {
	request, err := l.Next(ctx)
	if err != nil {
		return err
	}
	offer := make([]byte, 16)
	conn, err := request.Accept(ctx, cm.Params{PrivateData: offer, Prepare: func(c *cm.Conn) error {
		mr, err := c.Register([]byte(text), verbs.RemoteRead)
		if err == nil {
			_, err = binary.Encode(offer, binary.BigEndian, remoteBuffer{mr.Addr(), mr.RKey(), uint32(len(text))})
		}
		return err
	}})
	if err != nil {
		return err
	}
	<-conn.Done()
	return conn.Close()
}

type remoteBuffer struct {
	Addr      uint64
	RKey, Len uint32
}

func fetch(ctx context.Context, address string) (string, error) {
	conn, err := cm.Dial(ctx, address, cm.Params{})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	var remote remoteBuffer
	if _, err := binary.Decode(conn.PrivateData(), binary.BigEndian, &remote); err != nil {
		return "", err
	}
	mr, err := conn.Register(make([]byte, min(remote.Len, 4096)), verbs.LocalWrite)
	if err != nil {
		return "", err
	}
	if err := conn.QP.PostSend(verbs.SendWR{Op: verbs.OpRead, SGL: mr.SGL(mr.Bytes()), RemoteAddr: remote.Addr, RKey: remote.RKey}); err != nil {
		return "", err
	}
	_, err = conn.CQ.Next(ctx)
	return string(mr.Bytes()), err
}

// The client reads the server's memory, with a key that came as private data.
func Example() {
	ctx := context.Background()
	l, err := cm.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	published := make(chan error)
	go func() { published <- publish(ctx, l, "read me") }()
	text, err := fetch(ctx, l.Addr().String())
	fmt.Printf("%q %v\n", text, errors.Join(err, <-published))
	// Output: "read me" <nil>
}
