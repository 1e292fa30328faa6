package soft

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft-rdma/weft/internal/provider"
)

// A send queue frees a place when taken reaches its completion's position: too soon overflows
// the CQ, and too late refuses a post that has room.
func TestTakenStopsJustBeforeTheOldestCompletion(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := &cq{ring: make([]provider.WC, 8)}
		var held []provider.WC // each has its position for an ID
		qpn := rapid.Uint32Range(1, 3)
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				if len(held) < len(c.ring) {
					wc := provider.WC{QPN: qpn.Draw(t, "qpn")}
					wc.ID = must(c.push(&wc, false))
					held = append(held, wc)
				}
			},
			"take": func(t *rapid.T) {
				held = held[must(c.take(make([]provider.WC, rapid.IntRange(0, 2).Draw(t, "room")))):]
			},
			"purge": func(t *rapid.T) {
				purged := qpn.Draw(t, "qpn")
				c.Purge(purged)
				held = slices.DeleteFunc(held, func(wc provider.WC) bool { return wc.QPN == purged })
			},
			"": func(t *rapid.T) {
				want := c.added
				if len(held) > 0 {
					want = held[0].ID - 1
				}
				if got := c.taken.Load(); got != want {
					t.Fatalf("taken is %d, want %d", got, want)
				}
			},
		})
	})
}
