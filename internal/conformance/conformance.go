// Package conformance checks that a device behaves as the InfiniBand Architecture
// and libibverbs' manual say an adapter does. It uses the public API alone, so
// every device and link runs the same suite: call [Run].
package conformance

import (
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/internal/conformance/rig"
)

// A Target says how to open the two devices and connect them, and which path they must then take.
type Target = rig.Target

type test = func(*rig.T)

// connected holds for queue pairs however they were connected.
var connected = slices.Concat(transferTests, postingTests, orderTests, faultTests, flushTests, memoryTests, reregisterTests,
	windowTests, cqTests, srqTests, concurrencyTests, []test{randomRequestsMatchAModel})

// byHand sets attributes and states itself, or has no use for a connection.
var byHand = slices.Concat(objectTests, stateTests, retryTests, transitionTests, unreliableTests, datagramTests)

// Run runs the suite. Each test is a subtest with its function's name.
func Run(t *testing.T, target Target) {
	tests := connected
	if target.Listen == "" {
		tests = slices.Concat(connected, byHand)
	}
	for _, test := range tests {
		name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
		t.Run(name[strings.LastIndexByte(name, '.')+1:], func(t *testing.T) { test(rig.New(t, target)) })
	}
}
