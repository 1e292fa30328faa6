package launch

import (
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// forwarded are the signals that one process sends another to end it or tell it something.
// Those of job control are absent: they reach the whole group, and must stop this process too.
func forwarded() []os.Signal {
	const firstRealTime, lastRealTime = 35, 64 // 32 to 34 belong to C libraries
	signals := []os.Signal{
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGABRT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGTERM, unix.SIGWINCH, unix.SIGPWR,
	}
	for number := firstRealTime; number <= lastRealTime; number++ {
		signals = append(signals, syscall.Signal(number))
	}
	return signals
}

// catchSignals spares those that are ignored, as under nohup, so that the child inherits that.
func catchSignals() chan os.Signal {
	caught := make(chan os.Signal, 64)
	for _, sig := range forwarded() {
		if !signal.Ignored(sig) {
			signal.Notify(caught, sig)
		}
	}
	// A closed standard error must not take the place of the program's status.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	return caught
}

func forwardSignals(caught chan os.Signal, child *os.Process) {
	signal.Notify(caught, forwarded()...) // the child may handle one that it inherited as ignored
	for sig := range caught {
		// The terminal has sent these to the child too, and many programs take a second Ctrl-C as an order to die at once.
		fromKeyboard := sig == unix.SIGINT || sig == unix.SIGQUIT || sig == unix.SIGWINCH
		if !fromKeyboard || !isInForeground(child.Pid) {
			_ = child.Signal(sig) // it may have just ended
		}
	}
}

func isInForeground(pid int) bool {
	terminal, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(terminal)
	foreground, err := unix.IoctlGetUint32(terminal, unix.TIOCGPGRP)
	group, groupErr := unix.Getpgid(pid)
	return err == nil && groupErr == nil && group == int(foreground)
}

// ExitAs ends this process as a child ended: with its status, or by its signal.
func ExitAs(status syscall.WaitStatus) {
	if !status.Signaled() {
		os.Exit(status.ExitStatus())
	}
	sig := status.Signal()
	runtime.LockOSThread()
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // our core would overwrite the program's

	// Package signal cannot remove Go's handler, which would print goroutines or swallow the signal.
	var defaultAction struct{ handler, flags, restorer, mask uint64 }
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&defaultAction)), 0, unsafe.Sizeof(defaultAction.mask), 0, 0)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, new(unix.Sigset_t), nil)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), sig)
	os.Exit(128 + int(sig)) // a container's first process cannot kill itself
}
