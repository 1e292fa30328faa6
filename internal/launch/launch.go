// Package launch starts programs on Weft's drop-in libraries. It is the work behind weft run and weft env.
//
// [Prepare] returns a [Plan], whose variables are all that a program needs. Print them,
// or run a program with [Plan.Exec] or [Plan.Supervise].
package launch

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/weft-rdma/weft/internal/inventory"
	"github.com/weft-rdma/weft/internal/sysfs"
	"github.com/weft-rdma/weft/verbs"
)

// Options are what the command line adds to the environment.
type Options struct {
	Faults []string    // together they replace WEFT_FAULT
	Warn   func(error) // is told what will not work, though the program can start
}

// A Variable is a setting of the environment.
type Variable struct{ Name, Value string }

// A Plan is a checked way to run programs on Weft.
type Plan struct {
	Variables []Variable
	state     stateDir // empty if no directory could be had
	warn      func(error)
}

// Prepare finds the libraries, checks Weft's settings, and generates the sysfs tree.
func Prepare(options Options) (*Plan, error) {
	executable, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("find the weft executable, and so its libraries: %w", err)
	}
	libraryDir, err := findLibraries(executable)
	if err != nil {
		return nil, err
	}
	devices, err := inventory.Software() // opening the device checks its settings
	if err != nil {
		return nil, err
	}
	plan := &Plan{warn: options.Warn, Variables: loaderVariables(libraryDir, os.Getenv)}
	for _, warning := range misspeltSettings(os.Environ()) {
		plan.warn(warning)
	}
	plan.Variables = append(plan.Variables, settingsInForce(os.Getenv)...)
	if len(options.Faults) > 0 {
		spec := strings.Join(options.Faults, ",")
		if _, err := verbs.ParseFaults(spec); err != nil {
			return nil, fmt.Errorf("--fault: %w", err)
		}
		plan.Variables = slices.DeleteFunc(plan.Variables, func(v Variable) bool { return v.Name == "WEFT_FAULT" })
		plan.Variables = append(plan.Variables, Variable{"WEFT_FAULT", spec})
	}
	plan.addSysfs(devices[0])
	plan.Variables = append(plan.Variables, sanitizerVariable(os.Getenv))
	plan.Variables = append(plan.Variables, valgrindVariables(libraryDir, os.Getenv)...)
	plan.Variables = append(plan.Variables, defaultVariables(os.LookupEnv, userMCAParameters())...)
	return plan, nil
}

// addSysfs uses the first place that works. Most programs need no tree, so having none is not fatal.
func (p *Plan) addSysfs(device inventory.Device) {
	var root string
	var failures []string
	for _, parent := range stateParents() {
		state, err := openStateDir(parent)
		if err == nil {
			root, err = sysfs.Generate(string(state), device)
		}
		if err == nil {
			p.state = state
			state.prune()
			break
		}
		failures = append(failures, err.Error())
	}
	if p.state == "" {
		root = ""
		p.warn(fmt.Errorf("the device has no files in /sys, which ibstat and Open MPI's openib need: %s; set TMPDIR to a writable directory",
			strings.Join(failures, "; ")))
	}
	p.Variables = append(p.Variables, Variable{sysfs.Variable, root})
}

// environ returns this process's environment, with the plan's variables and then extra ones.
func (p *Plan) environ(extra ...Variable) []string {
	env := os.Environ()
	for _, v := range slices.Concat(p.Variables, extra) {
		prefix := v.Name + "="
		env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, prefix) })
		env = append(env, prefix+v.Value)
	}
	return env
}
