package perf

import (
	"fmt"
	"os"
)

// A CPUMeter measures how busy all of the machine's processors are, interrupts included.
type CPUMeter struct {
	busy, total uint64 // clock ticks since boot
}

// Percent returns the share of processor time in use since the previous call, or since boot.
func (m *CPUMeter) Percent() (float64, error) {
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return 0, fmt.Errorf("measure CPU use: %w", err)
	}
	return m.advance(string(stat))
}

func (m *CPUMeter) advance(stat string) (float64, error) {
	var user, nice, system, idle, iowait, irq, softirq uint64
	if _, err := fmt.Sscanf(stat, "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &iowait, &irq, &softirq); err != nil {
		return 0, fmt.Errorf("measure CPU use: /proc/stat: %w", err)
	}
	before := *m
	m.busy = user + nice + system + irq + softirq
	m.total = m.busy + idle + iowait
	if m.total <= before.total {
		return 0, nil
	}
	return 100 * float64(m.busy-before.busy) / float64(m.total-before.total), nil
}
