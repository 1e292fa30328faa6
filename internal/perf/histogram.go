// Package perf is the measuring engine behind Weft's benchmark commands.
//
// [Histogram] and [CPUMeter] serve any benchmark. [DialStress] and
// [ListenStress] set up the two ends of an rds-stress run, and [Ping] times
// round trips to a node. Nothing here prints.
package perf

import (
	"iter"
	"math"
	"math/bits"
	"time"
)

// Each power of two is split into 64 buckets, so a quantile is off by under 1%.
// Durations beyond 2^40 ns (18 minutes) share the last bucket.
const (
	subBucketBits = 6
	rangeBits     = 40
	bucketCount   = (rangeBits - subBucketBits + 1) << subBucketBits
)

// A Histogram summarises durations in constant space and time. Its zero value is empty.
type Histogram struct {
	count         uint64
	sum, min, max time.Duration
	buckets       [bucketCount]uint64
}

func bucketOf(d time.Duration) int {
	ns := min(uint64(d), 1<<rangeBits-1)
	shift := max(bits.Len64(ns)-subBucketBits-1, 0)
	return shift<<subBucketBits + int(ns>>shift)
}

func bucketMiddle(bucket int) time.Duration {
	shift := max(bucket>>subBucketBits-1, 0)
	return time.Duration(bucket-shift<<subBucketBits)<<shift + time.Duration(1)<<shift/2
}

// Record adds one duration, which must not be negative.
func (h *Histogram) Record(d time.Duration) {
	h.widen(d, d)
	h.count++
	h.sum += d
	h.buckets[bucketOf(d)]++
}

// Merge adds everything that other has recorded.
func (h *Histogram) Merge(other *Histogram) {
	if other.count == 0 {
		return
	}
	h.widen(other.min, other.max)
	h.count += other.count
	h.sum += other.sum
	for i := range other.buckets {
		h.buckets[i] += other.buckets[i]
	}
}

func (h *Histogram) widen(low, high time.Duration) {
	if h.count == 0 || low < h.min {
		h.min = low
	}
	h.max = max(h.max, high)
}

// Count returns how many durations were recorded.
func (h *Histogram) Count() uint64 { return h.count }

// Min returns the exact shortest duration. Like the other statistics, it is 0 when there is none.
func (h *Histogram) Min() time.Duration { return h.min }

// Max returns the exact longest duration.
func (h *Histogram) Max() time.Duration { return h.max }

// Mean returns the exact average.
func (h *Histogram) Mean() time.Duration { return mean(h.sum, h.count) }

func mean(sum time.Duration, count uint64) time.Duration {
	return sum / time.Duration(max(count, 1))
}

// Quantile returns the duration that the fraction q of those recorded do not exceed.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := max(uint64(math.Ceil(q*float64(h.count))), 1)
	var seen uint64
	for d, count := range h.Buckets() {
		if seen += count; seen >= rank {
			return d
		}
	}
	return h.max
}

// CountBelow returns how many durations are shorter than limit, to the buckets' precision.
func (h *Histogram) CountBelow(limit time.Duration) uint64 {
	var count uint64
	for _, n := range h.buckets[:bucketOf(limit)] {
		count += n
	}
	return count
}

// Buckets yields the middle and the count of each bucket that is not empty, shortest first.
func (h *Histogram) Buckets() iter.Seq2[time.Duration, uint64] {
	return func(yield func(time.Duration, uint64) bool) {
		for i := range h.buckets {
			if h.buckets[i] > 0 && !yield(min(max(bucketMiddle(i), h.min), h.max), h.buckets[i]) {
				return
			}
		}
	}
}

// StdDev returns the standard deviation, to the buckets' precision.
func (h *Histogram) StdDev() time.Duration {
	var squares float64
	for d, count := range h.Buckets() {
		off := float64(d - h.Mean())
		squares += off * off * float64(count)
	}
	return time.Duration(math.Sqrt(squares / float64(max(h.count, 1))))
}
