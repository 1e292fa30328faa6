//go:build interop

package verbsagent

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
)

// private is private data, as a word.
type private []byte

func (p private) String() string { return "x" + hex.EncodeToString(p) }

func (p *private) Scan(state fmt.ScanState, _ rune) error {
	word, err := state.Token(true, nil)
	if err == nil {
		*p, err = hex.DecodeString(strings.TrimPrefix(string(word), "x"))
	}
	return err
}

// quoted is text that may have spaces, as a word.
type quoted string

func (q quoted) String() string { return strconv.Quote(string(q)) }

func (q *quoted) Scan(state fmt.ScanState, _ rune) error {
	_, err := fmt.Fscanf(state, " %q", (*string)(q))
	return err
}
