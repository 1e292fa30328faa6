package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

// TestMain lets the test binary be the harness's children.
func TestMain(m *testing.M) {
	if isChild() {
		main()
		return
	}
	m.Run()
}

func TestSettingsThatWouldBeIgnoredAreRefused(t *testing.T) {
	for _, tc := range []struct {
		contender string
		job       job
		want      string
	}{
		{"weft", job{Transport: shm, TLS: true}, "-transport tcp"},
		{"weft", job{Transport: shm, Attached: sending}, "-transport tcp"},
		{"weft", job{Transport: tcp, Attached: "both"}, "sender or receiver"},
		{"weft", job{Transport: tcp, TLS: true, IdlePeers: 1}, "no certificates"},
		{"net", job{Transport: tcp, TLS: true}, "does not take -tls"},
		{"grpc", job{Transport: tcp, Attached: sending}, "does not take -attached"},
		{"verbs", job{Transport: shm, Verbs: verbsJob{Keep: true}}, "does not take -keep"},
	} {
		tc.job.Work, tc.job.Size = rate, 64
		err := tc.job.check()
		if err == nil {
			err = checkContender(tc.contender, tc.job)
		}
		if err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s, %+v: got %v, want %q", tc.contender, tc.job, err, tc.want)
		}
	}
}

func TestRowsRunInProcessesAndAreProfiled(t *testing.T) {
	h := &harness{found: map[string][]contender{}, tmp: t.TempDir(), duration: 10 * time.Millisecond, layout: pinned, label: "row"}
	if err := h.chooseCPUs(""); err != nil {
		t.Skip(err)
	}
	ends := []string{"row-receiver-1.prof", "row-sender-1.prof"}
	// The hosting peer of an attached row is run 2.
	relayed := []string{"row-receiver-1.prof", "row-receiver-2.prof", "row-relay-1.prof", "row-sender-1.prof", "row-sender-2.prof"}
	for id, want := range map[string][]string{
		"attached/sender/8k": relayed, "attached/receiver/8k": relayed, "tls/8k": ends, "cookie/speed/tcp/page-16": ends,
	} {
		t.Run(id, func(t *testing.T) {
			h.profiles, h.runs = t.TempDir(), 0
			rows, err := selectRows("^" + id + "$")
			if err != nil {
				t.Fatal(err)
			}
			runners, err := h.runners(t.Context(), rows[0])
			if err != nil {
				t.Fatal(err)
			}
			for _, r := range runners {
				if s, err := r.run(t.Context(), r.job); err != nil || s.figure <= 0 {
					t.Fatalf("%s: got %v, %v", r.name, s, err)
				}
			}
			if got := filledFiles(t, h.profiles); !slices.Equal(got, want) {
				t.Errorf("got profiles %v, want %v", got, want)
			}
		})
	}
}

func filledFiles(t *testing.T, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, e := range entries {
		if info, err := e.Info(); err == nil && info.Size() > 0 {
			names = append(names, e.Name())
		}
	}
	return names
}
