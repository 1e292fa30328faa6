package stress

import "fmt"

// A Greeting is the byte that follows the options, and the byte that answers it.
// Oracle's passive end echoes any value but 97, so two Weft ends can recognise
// each other by a pair that differs.
type Greeting byte

// The greetings.
const (
	GreetOracle      Greeting = 0
	GreetWeftActive  Greeting = 'W'
	GreetWeftPassive Greeting = 'w' // only in answer to GreetWeftActive; Ready or Failed follows
)

// A NoticeKind says what a [Notice] announces.
type NoticeKind uint8

// The notices. A good run has all but Failed, in this order; Failed may replace any of them.
const (
	Ready   NoticeKind = 1 + iota // the passive end agrees, and its tasks are bound
	Stop                          // send no new requests
	Drained                       // every request of this end has been acknowledged
	Failed                        // the text says why
	Settled                       // only with RDMA: every transfer that this end made is complete and checked
)

const (
	noticeHeaderLen = 3
	maxNoticeText   = 1024
)

// A Notice is a control message between two Weft ends. Oracle's tool has none.
type Notice struct {
	Kind NoticeKind
	Text string // from the peer: escape it before printing
}

// ParseNotice decodes the notice that starts b. The returned rest aliases b.
func ParseNotice(b []byte) (n Notice, rest []byte, err error) {
	if len(b) < noticeHeaderLen {
		return Notice{}, nil, ErrTruncated
	}
	kind, length, rest := NoticeKind(b[0]), int(be.Uint16(b[1:])), b[noticeHeaderLen:]
	if kind < Ready || kind > Settled || length > maxNoticeText {
		return Notice{}, nil, fmt.Errorf("malformed rds-stress notice: kind %d, %d bytes", kind, length)
	}
	if len(rest) < length {
		return Notice{}, nil, ErrTruncated
	}
	return Notice{Kind: kind, Text: string(rest[:length])}, rest[length:], nil
}

// Append adds the notice to b, cutting off text that is too long.
func (n Notice) Append(b []byte) []byte {
	text := n.Text[:min(len(n.Text), maxNoticeText)]
	return append(be.AppendUint16(append(b, byte(n.Kind)), uint16(len(text))), text...)
}
