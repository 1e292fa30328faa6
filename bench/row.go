package main

import (
	"context"
	"fmt"
	"slices"
)

// A row is one line of the report: a comparison or, if it has a gauge, an
// absolute figure.
type row struct {
	id     string // what -rows matches
	table  string // the heading it appears under
	title  string
	weft   entry
	target target

	peers   []entry // the fastest is the one compared
	excess  bool    // the figure is Weft's nanoseconds less the peer's, not a ratio
	inGuest bool    // it runs only with -guest

	gauge func(context.Context, *harness, entry) (float64, error)
	unit  string
}

// An entry is a contender and what it is to do.
type entry struct {
	contender string // a key of finders
	job       job
	as        string // replaces the contender's name in the report
}

// forInformation ends the heading of each table whose rows have no target.
const forInformation = "for information"

// allRows is every suite, in the order of the report.
func allRows() []row { return slices.Concat(rdsRows(), cookieRows(), verbsRows(), dropInRows()) }

// A bound is the side of its limit on which a figure must lie.
type bound string

const (
	atLeast bound = "≥"
	atMost  bound = "≤"
	above   bound = ">"
	below   bound = "<"
)

// A target limits a row's figure: for a comparison, Weft's over the peer's.
// A row that is only for information has the zero target.
type target struct {
	bound bound
	limit float64
	far   float64 // replaces limit on far cores, unless 0
}

func (t target) limitAt(d distance) float64 {
	if d == far && t.far != 0 {
		return t.far
	}
	return t.limit
}

func (t target) met(v float64, d distance) bool {
	limit := t.limitAt(d)
	switch t.bound {
	case atLeast:
		return v >= limit
	case atMost:
		return v <= limit
	case above:
		return v > limit
	case below:
		return v < limit
	}
	return false
}

// cells returns the report's Target and Result for a figure.
func (t target) cells(v float64, d distance, unit string) (goal, result string) {
	if t.bound == "" {
		return "none", ""
	}
	goal = fmt.Sprintf("%s %g%s", t.bound, t.limitAt(d), unit)
	if t.met(v, d) {
		return goal, "met"
	}
	return goal, "**missed**"
}
