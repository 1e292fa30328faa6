package rig

import (
	"os"

	"github.com/weft-rdma/weft/verbs"
)

// The targets of weft0, connected by hand.
var (
	SharedMemory = Target{Name: "shm", Link: "shm", Copy: ByProcessVM}
	Allocator    = Target{Name: "shm-alloc", Link: "shm", Copy: ByMapping, Alloc: true}
	RingsOnly    = Target{Name: "shm-rings", Link: "shm", Config: verbs.Config{DisableDirectCopy: true}}
	Network      = Target{Name: "tcp", Link: "iwarp", Config: verbs.Config{DisableSharedMemory: true}}
)

// ThroughCM returns the target with connections made by package cm, on loopback.
func (target Target) ThroughCM() Target {
	target.Name, target.Listen = "cm-"+target.Name, "127.0.0.1:0"
	return target
}

// Descriptors counts the files that this process has open.
func (t *T) Descriptors() int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	t.Must(err)
	return len(entries)
}
