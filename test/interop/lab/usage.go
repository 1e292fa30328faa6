//go:build interop

package lab

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a process costs its machine.
type Usage struct {
	CPU         time.Duration // since it started
	Dials       int64         // TCP connections that its namespace has tried to make
	Descriptors int64
	Resident    int64 // bytes, counting the program's text, which its copies share
	Private     int64 // the resident bytes that no file backs
}

var (
	residentKiB = regexp.MustCompile(`VmRSS:\s+(\d+)`)
	privateKiB  = regexp.MustCompile(`Rss(?:Anon|Shmem):\s+(\d+)`)
	activeOpens = regexp.MustCompile(`Tcp:(?: -?\d+){4} (\d+)`)
)

// Usage measures a process in a namespace, without waking it.
func (p *Process) Usage(t testing.TB) Usage {
	t.Helper()
	// As clock_getcpuclockid(3) makes it; /proc counts only whole ticks.
	const schedulerClock = 2
	var cpu unix.Timespec
	clockErr := unix.ClockGettime(^int32(p.PID())<<3|schedulerClock, &cpu)
	status, statusErr := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	fds, fdErr := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID()))
	snmp, snmpErr := os.ReadFile(fmt.Sprintf("/proc/%d/net/snmp", p.PID()))
	if err := errors.Join(clockErr, statusErr, fdErr, snmpErr); err != nil {
		t.Fatalf("measure %v: %v", p, err)
	}
	return Usage{
		CPU:         time.Duration(cpu.Nano()),
		Dials:       sum(activeOpens, string(snmp)),
		Descriptors: int64(len(fds)),
		Resident:    sum(residentKiB, string(status)) << 10,
		Private:     sum(privateKiB, string(status)) << 10,
	}
}
