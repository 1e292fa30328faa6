#!/bin/sh
# build.sh OUTPUT builds the Go library. It is a guest in a C program, which takes a few
# changes to Go's runtime; the installed Go is left as it is.
set -eu
output=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Go refuses an overlay within its module cache, which is where it keeps a toolchain that it has fetched.
ln -s "$(go env GOROOT)" "$work/go"
runtime=$work/go/src/runtime

overlay=
change() {
	sed -E "$2" "$runtime/$1" >"$work/$1"
	! cmp -s "$runtime/$1" "$work/$1" || echo "$0: warning: the change to runtime/$1 does not apply to $(go env GOVERSION)" >&2
	overlay="${overlay:+$overlay, }\"$runtime/$1\": \"$work/$1\""
}

# Go's threads unblock these, and would take them from a program that waits for them.
change sigtab_linux_generic.go '/"(SIGCHLD|SIGPROF|signal 34)/s/ \+ _SigUnblock//'

# Every call from C receives from this closed channel, which takes a lock that all threads share. A select does not.
change cgocall.go 's/^(\s*)<-main_init_done$/\1select { case <-main_init_done: default: <-main_init_done }/'

# A thread that keeps calling looks like a goroutine that never yields. Each time slice then costs
# it some fifty wake-ups of Go's monitor, for nothing: it has a processor of its own.
change proc.go 's/^(const forcePreemptNS =).*/\1 500 * 1000 * 1000/'

echo "{\"Replace\": {$overlay}}" >"$work/overlay.json"

# Go has no signal handlers there, so it must not preempt by signal. Nor may it keep the cgroup's files open.
# With Go's debugging information, gdb would warn of a script that it cannot load.
GOROOT=$work/go CGO_ENABLED=1 "$work/go/bin/go" build -trimpath -tags dropin -buildmode=c-shared -overlay "$work/overlay.json" \
	-ldflags '-w -X runtime.godebugDefault=asyncpreemptoff=1,containermaxprocs=0' -o "$output" "$(dirname "$0")"
rm -f "${output%.so}.h"
