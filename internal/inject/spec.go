// Package inject decides which faults weft0 injects. A [Spec] says what is wanted,
// an [Adapter] holds what its queue pairs share, and each of those asks its own [Stream].
// Carrying the faults out is left to the device.
package inject

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// ErrInjected is part of every failure that an injected fault causes.
var ErrInjected = errors.New("an injected fault")

// A Spec is verbs.Faults, which documents it.
type Spec struct {
	Seed uint64

	Delay, Jitter time.Duration
	LossPercent   float64
	RNRPercent    float64

	QPErrorAfter   uint64
	PeerDeathAfter uint64
	PortDownAfter  uint64
	PortUpAfter    time.Duration
}

// A word is a field of a Spec, as people type it.
type word struct {
	name, example string
	value         value
}

func (s *Spec) words() []word {
	return []word{
		{"seed", "7", (*seed)(&s.Seed)},
		{"delay", "2ms", (*duration)(&s.Delay)},
		{"jitter", "500us", (*duration)(&s.Jitter)},
		{"loss", "1%", (*percent)(&s.LossPercent)},
		{"rnr", "5%", (*percent)(&s.RNRPercent)},
		{"qp-error", "1000", (*count)(&s.QPErrorAfter)},
		{"peer-death", "1000", (*count)(&s.PeerDeathAfter)},
		{"port-down", "1000", (*count)(&s.PortDownAfter)},
		{"port-up", "2s", (*duration)(&s.PortUpAfter)},
	}
}

// A space before NAME= does the work of a comma.
var spaceBeforeWord = regexp.MustCompile(`\s+([a-z_-]+\s*=)`)

// Parse reads a list such as "seed=7,loss=1%". Of a word that is repeated, the last counts.
func Parse(text string) (Spec, error) {
	var s Spec
	for item := range strings.SplitSeq(spaceBeforeWord.ReplaceAllString(strings.ToLower(text), ",$1"), ",") {
		if item = strings.TrimSpace(item); item == "off" {
			s = Spec{}
		} else if item != "" {
			if err := s.set(item); err != nil {
				return Spec{}, err
			}
		}
	}
	if err := s.Check(); err != nil {
		return Spec{}, err
	}
	return s, nil
}

func (s *Spec) set(item string) error {
	name, text, _ := strings.Cut(item, "=")
	name, text = strings.TrimSpace(name), strings.TrimSpace(text)
	words := s.words()
	i := slices.IndexFunc(words, func(w word) bool { return w.name == strings.ReplaceAll(name, "_", "-") })
	if i < 0 {
		names := make([]string, len(words))
		for i, w := range words {
			names[i] = w.name
		}
		return fmt.Errorf("there is no fault %.40q; the words are %s", name, strings.Join(names, ", "))
	}
	if w := words[i]; !w.value.parse(text) || !w.value.valid() {
		return w.refuse(text)
	}
	return nil
}

func (w word) refuse(text string) error {
	return fmt.Errorf("%s is %.40q; it takes %s, as in %s=%s", w.name, text, w.value.wanted(), w.name, w.example)
}

// Check reports a value that is out of range, or that has no meaning alone.
func (s Spec) Check() error {
	for _, w := range s.words() {
		if !w.value.valid() {
			return w.refuse(w.value.String())
		}
	}
	if s.PortUpAfter != 0 && s.PortDownAfter == 0 {
		return errors.New("port-up needs port-down, as in port-down=1000,port-up=2s")
	}
	return nil
}

// String writes what [Parse] reads. With no faults that is "off".
func (s Spec) String() string {
	var items []string
	for _, w := range s.words() {
		if !w.value.isZero() {
			items = append(items, w.name+"="+w.value.String())
		}
	}
	if items == nil {
		return "off"
	}
	return strings.Join(items, ",")
}
