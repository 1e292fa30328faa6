package main

import (
	"context"
	"maps"
	"slices"
	"strings"
)

// A finder locates, or builds, every installed version of a contender.
type finder func(context.Context, *harness) ([]contender, error)

// finders holds the contenders, by the names that rows and -one use.
var finders = map[string]finder{
	"weft":   builtIn("weft", "Weft"),
	"ring":   builtIn("ring", "a bare ring"),
	"net":    builtIn("net", "Go TCP"),
	"grpc":   builtIn("grpc", grpcName),
	"ucx":    findUCX,
	"zeromq": findZeroMQ,
}

// openers holds the contenders written in Go.
var openers = map[string]opener{
	"weft": openWeft,
	"ring": openRing,
	"net":  openNet,
	"grpc": openGRPC,
}

func builtIn(key, name string) finder {
	return func(_ context.Context, h *harness) ([]contender, error) {
		return []contender{h.goContender(key, name)}, nil
	}
}

func contenderNames() string { return strings.Join(slices.Sorted(maps.Keys(finders)), ", ") }
