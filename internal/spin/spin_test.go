package spin

import (
	"slices"
	"sync"
	"testing"
	"time"
)

func TestAWaiterPollsLessOftenWhilePollingFails(t *testing.T) {
	var w Waiter
	var polledIn []int
	for wait := range 800 {
		w.Wait(func() bool {
			if !slices.Contains(polledIn, wait) {
				polledIn = append(polledIn, wait)
			}
			return false
		})
	}
	if want := []int{0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 767}; !slices.Equal(polledIn, want) {
		t.Fatalf("polled in waits %v, want %v", polledIn, want)
	}
	for !w.Wait(func() bool { return true }) {
		continue
	}
	if !w.Wait(func() bool { return true }) {
		t.Fatal("one success did not restore polling")
	}
}

func TestMutexExcludesAndStarvesNobody(t *testing.T) {
	const goroutines, each = 8, 20_000
	var m Mutex
	var wg sync.WaitGroup
	total := 0
	for range goroutines {
		wg.Go(func() {
			for i := range each {
				m.Lock()
				seen := total
				if i%5000 == 0 {
					time.Sleep(time.Millisecond) // long enough for the others to park
				}
				total = seen + 1
				m.Unlock()
			}
		})
	}
	if wg.Wait(); total != goroutines*each {
		t.Fatalf("counted %d, want %d", total, goroutines*each)
	}
}
