package cli

import (
	"io"
	"log/slog"
	"time"
)

const (
	logPeriod      = time.Minute
	linesPerPeriod = 100
)

// newNodeLogger prints warnings, without the repeats of a refused peer that calls many times a second.
func newNodeLogger(w io.Writer, now func() time.Time) *slog.Logger {
	withoutTime := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}
	return slog.New(slog.NewTextHandler(&repeatFilter{w: w, now: now}, &slog.HandlerOptions{Level: slog.LevelWarn, ReplaceAttr: withoutTime}))
}

// A repeatFilter passes each line once a period. Its handler serialises the writes.
type repeatFilter struct {
	w     io.Writer
	now   func() time.Time
	until time.Time
	seen  map[string]bool
}

func (f *repeatFilter) Write(line []byte) (int, error) {
	if now := f.now(); !now.Before(f.until) {
		f.seen, f.until = map[string]bool{}, now.Add(logPeriod)
	}
	if f.seen[string(line)] || len(f.seen) == linesPerPeriod {
		return len(line), nil
	}
	f.seen[string(line)] = true
	return f.w.Write(line)
}
