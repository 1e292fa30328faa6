#!/bin/sh
# build.sh OUTPUT builds the Go library. It is a guest in a C program, which takes three
# changes to Go's runtime; the installed Go is left as it is.
set -eu
output=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Go refuses an overlay within its module cache, which is where it keeps a toolchain that it has fetched.
ln -s "$(go env GOROOT)" "$work/go"
runtime=$work/go/src/runtime

# Go's threads unblock these, and would take them from a program that waits for them.
sed -E '/"(SIGCHLD|SIGPROF|signal 34)/s/ \+ _SigUnblock//' "$runtime/sigtab_linux_generic.go" >"$work/signals.go"

# Every call from C receives from this closed channel, which takes a lock that all threads share. A select does not.
sed -E 's/^(\s*)<-main_init_done$/\1select { case <-main_init_done: default: <-main_init_done }/' "$runtime/cgocall.go" >"$work/calls.go"

printf '{"Replace": {"%s": "%s", "%s": "%s"}}' \
	"$runtime/sigtab_linux_generic.go" "$work/signals.go" "$runtime/cgocall.go" "$work/calls.go" >"$work/overlay.json"

# Go has no signal handlers there, so it must not preempt by signal. Nor may it keep the cgroup's files open.
# With Go's debugging information, gdb would warn of a script that it cannot load.
GOROOT=$work/go CGO_ENABLED=1 "$work/go/bin/go" build -trimpath -tags dropin -buildmode=c-shared -overlay "$work/overlay.json" \
	-ldflags '-w -X runtime.godebugDefault=asyncpreemptoff=1,containermaxprocs=0' -o "$output" "$(dirname "$0")"
rm -f "${output%.so}.h"
