package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A finder locates, or builds, every installed version of a contender.
type finder func(context.Context, *harness) ([]contender, error)

// finders holds the contenders, by the names that rows and -one use.
var finders = map[string]finder{
	"weft":        builtIn("weft", "Weft"),
	"verbs":       builtIn("verbs", "Weft"),
	"copy":        builtIn("copy", "one memory copy"),
	"ring":        builtIn("ring", "a bare ring"),
	"net":         builtIn("net", "Go TCP"),
	"grpc":        builtIn("grpc", grpcName),
	"cookie":      builtIn("cookie", "Weft"),
	"grpc-stream": builtIn("grpc-stream", grpcStreamName),
	"grpc-unary":  builtIn("grpc-unary", grpcUnaryName),
	"ucx":         findUCX,
	"zeromq":      findZeroMQ,
	"calls-c":     findCCalls,
	"calls-go":    findGoCalls,
	"afrds":       findAFRDS,
	"perftest":    findPerftest,
	"guest-weft":  findGuestWeft,
	"guest-siw":   findInGuest(siw),
	"guest-rxe":   findInGuest(rxe),
	"mpi-ucx":     findNetPIPE(mpiOnUCX),
	"mpi-openib":  findNetPIPE(mpiOnOpenIB),
	"mpi-tcp":     findNetPIPE(mpiOnTCP),
}

// parties holds the contenders written in Go.
var parties = map[string]func(spec) (party, error){
	"weft":        looping(openWeft),
	"verbs":       openVerbs,
	"copy":        openCopy,
	"ring":        looping(openRing),
	"net":         looping(openNet),
	"grpc":        looping(openGRPC),
	"cookie":      openCookie,
	"grpc-stream": openGRPCStream,
	"grpc-unary":  openGRPCUnary,
}

// visitors holds the idle peers of the contenders that can have them.
var visitors = map[string]opener{
	"weft":  openWeft,
	"verbs": openVerbsVisitor,
}

// checkContender refuses a job with a setting that the contender would silently ignore.
func checkContender(name string, j job) error {
	for _, setting := range []struct {
		flag    string
		isSet   bool
		takenBy []string
	}{
		{"-tls", j.TLS, []string{"weft", "cookie", "grpc", "grpc-stream", "grpc-unary"}},
		{"-attached", j.Attached != "", []string{"weft", "cookie"}},
		{"-keep", j.Verbs.Keep, []string{"cookie"}},
		{"-call", j.Call != "", []string{"calls-c", "calls-go"}},
		{"-peak", j.Peak, []string{"mpi-ucx", "mpi-openib", "mpi-tcp"}},
	} {
		if setting.isSet && !slices.Contains(setting.takenBy, name) {
			return fmt.Errorf("%s does not take %s; use it with %s", name, setting.flag, strings.Join(setting.takenBy, ", "))
		}
	}
	return nil
}

func builtIn(key, name string) finder {
	return func(_ context.Context, h *harness) ([]contender, error) {
		return []contender{h.goContender(key, name)}, nil
	}
}

func contenderNames() string { return strings.Join(slices.Sorted(maps.Keys(finders)), ", ") }
