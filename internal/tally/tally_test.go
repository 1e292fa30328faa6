package tally

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

func (d Dir) set(t *testing.T, name, text string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(string(d), name), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func (d Dir) want(t *testing.T, name string, want uint64) {
	t.Helper()
	if got, err := d.Read([]string{name}); err != nil || got[name] != want {
		t.Errorf("%s is %v, %v; want %d", name, got, err, want)
	}
}

func TestContributorsLoseNothing(t *testing.T) {
	const contributors, total = 4, 200
	dir := Dir(t.TempDir())
	dir.set(t, "n", Zero)
	var group sync.WaitGroup
	for range contributors {
		group.Go(func() {
			c := dir.NewContributor()
			for n := range uint64(total) {
				_ = c.Publish(Counts{"n": n}) // the last call makes up for one that lost patience
			}
			if err := c.Publish(Counts{"n": total}); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	dir.want(t, "n", contributors*total)
}

func TestWhatFailsIsAddedLaterAndOnce(t *testing.T) {
	dir := Dir(t.TempDir())
	dir.set(t, "present", Zero)
	c, totals := dir.NewContributor(), Counts{"present": 3, "missing": 5}
	if c.Publish(totals) == nil {
		t.Error("a missing counter was no error")
	}
	dir.set(t, "missing", Zero)
	if err := c.Publish(totals); err != nil {
		t.Error(err)
	}
	dir.want(t, "present", 3)
	dir.want(t, "missing", 5)
}

func TestCounterStopsAtItsMaximum(t *testing.T) {
	dir := Dir(t.TempDir())
	dir.set(t, "n", fmt.Sprintln(uint64(math.MaxUint64-1)))
	if err := dir.NewContributor().Publish(Counts{"n": 5}); err != nil {
		t.Error(err)
	}
	dir.want(t, "n", math.MaxUint64)
}

func FuzzParse(f *testing.F) {
	f.Add("12\n")
	f.Add("-1")
	f.Fuzz(func(t *testing.T, text string) {
		if value, err := parse(strings.NewReader(text)); err == nil && !strings.Contains(text, fmt.Sprint(value)) {
			t.Errorf("%q gave %d", text, value)
		}
	})
}
