package main

import (
	"os"
	"testing"
)

func TestParseUCX(t *testing.T) {
	const header = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
	if v, err := parseUCXRate("UCX WARN a, b\n" + header + " 500,0.161,0.539,0.392,113.15,155.70,1853808,2550920\n"); v != 2550920 || err != nil {
		t.Errorf("got %v, %v; want the overall rate", v, err)
	}
	for _, out := range []string{"", header, header + "500,0.161\n", "1,2,3,4,5,6,7,8\n"} {
		if v, err := parseUCXRate(out); err == nil {
			t.Errorf("%q: got %v, want an error", out, v)
		}
	}
	if got := parseUCXVersion("# Library version: 1.22.0\n# Library path: libucs.so.0.0.0\n"); got != "1.22.0" {
		t.Errorf("version: got %q", got)
	}
}

func TestParseResident(t *testing.T) {
	if v, err := parseResident("00400000-7ffd ---p 00000000 00:00 0 [rollup]\nRss:    1820 kB\nPss:     311 kB\n"); v != 1820 || err != nil {
		t.Errorf("got %v, %v", v, err)
	}
	if _, err := parseResident(""); err == nil {
		t.Error("no error for an empty file")
	}
}

func TestFormat(t *testing.T) {
	for _, tc := range []struct {
		job    job
		figure float64
		want   string
	}{
		{smallLatency.job(shm), 120e-9, "120 ns"},
		{smallLatency.job(tcp), 6.5e-6, "6.50 µs"},
		{smallRate.job(shm), 26e6, "26.0 M/s"},
		{large.job(shm), 1000, "1.05 GB/s"},
	} {
		if got := tc.job.format(tc.figure); got != tc.want {
			t.Errorf("got %q, want %q", got, tc.want)
		}
	}
}

func TestCPUTimeReadsAProcessClock(t *testing.T) {
	if d, err := cpuTime(os.Getpid()); d <= 0 || err != nil {
		t.Errorf("got %v, %v", d, err)
	}
}
