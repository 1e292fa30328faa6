package pingpong

import (
	"bytes"
	"errors"
	"fmt"
	"os"
)

// The server sends back what it has received. The original's check is that a client
// zeroes the first byte of each page, and its server finds those bytes zero.
const (
	smallestPage = 4096
	unwritten    = 0xFF // is nowhere in a message
)

// fillMessage writes a client's message, which passes the check of a server with any size of page.
func fillMessage(message []byte) {
	for i := range message {
		if message[i] = byte(i % 251); i%smallestPage == 0 {
			message[i] = 0
		}
	}
}

func markUnwritten(buf []byte) {
	for i := range buf {
		buf[i] = unwritten
	}
}

// checkPages is a server's check, which cannot assume more than the original client promises.
func checkPages(message []byte) error {
	for page, size := 0, os.Getpagesize(); page*size < len(message); page++ {
		if message[page*size] != 0 {
			return fmt.Errorf("invalid data in page %d; a stock client needs -c too", page)
		}
	}
	return nil
}

// checkEcho is a client's check.
func checkEcho(echo, message []byte) error {
	if !bytes.Equal(echo, message) {
		return errors.New("invalid data: the message that came back differs from the one sent")
	}
	return nil
}
