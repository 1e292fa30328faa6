package cli

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const defaultTimeout = 30 * time.Second

// A byteSize is a flag such as 1024, 64K or 1M.
type byteSize uint32

func (s *byteSize) Type() string   { return "bytes" }
func (s *byteSize) String() string { return strconv.FormatUint(uint64(*s), 10) }

func (s *byteSize) Set(text string) error {
	n, err := units.RAMInBytes(text)
	if err != nil || n < 0 || n > math.MaxUint32 {
		return errors.New("write a size such as 1024, 64K or 1M")
	}
	*s = byteSize(n)
	return nil
}

// An interval is a flag that takes seconds, as in rds-tools, or a number with a unit.
type interval time.Duration

func (i *interval) Type() string   { return "time" }
func (i *interval) String() string { return time.Duration(*i).String() }

func (i *interval) Set(text string) error {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(strings.Replace(text, "sec", "s", 1))
	if err != nil || d < 0 {
		return errors.New("write a time such as 2, 0.5, 10ms or 100usec")
	}
	*i = interval(d)
	return nil
}

// wholeSeconds is an interval for a format that has no finer unit.
type wholeSeconds uint32

func (s *wholeSeconds) Type() string   { return "seconds" }
func (s *wholeSeconds) String() string { return strconv.FormatUint(uint64(*s), 10) }

func (s *wholeSeconds) Set(text string) error {
	var i interval
	if i.Set(text) != nil || time.Duration(i)%time.Second != 0 || time.Duration(i)/time.Second > math.MaxUint32 {
		return errors.New("write a whole number of seconds, such as 10, 30s or 5m")
	}
	*s = wholeSeconds(time.Duration(i) / time.Second)
	return nil
}

// A timeLimit is an interval that cannot be zero.
type timeLimit struct{ *interval }

func (l timeLimit) Set(text string) error {
	if err := l.interval.Set(text); err != nil || *l.interval > 0 {
		return err
	}
	return errors.New("write a time above zero, such as 30s")
}

func addTimeoutFlag(cmd *cobra.Command, timeout *time.Duration, initial time.Duration, usage string) {
	*timeout = initial
	cmd.Flags().Var(timeLimit{(*interval)(timeout)}, "timeout", usage)
}

func addJSONFlag(cmd *cobra.Command, asJSON *bool) {
	cmd.Flags().BoolVar(asJSON, "json", false, "print one JSON document instead of text")
}

// A zeroOrOne is a switch that, as in rds-tools, needs its value.
type zeroOrOne bool

func (z *zeroOrOne) Type() string { return "0|1" }

func (z *zeroOrOne) String() string {
	if *z {
		return "1"
	}
	return "0"
}

func (z *zeroOrOne) Set(text string) error {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return errors.New("write 0 or 1")
	}
	*z = zeroOrOne(on)
	return nil
}

// A foreignFlag is one that the original tool has and Weft does not act on. It is hidden from the help.
type foreignFlag struct {
	name, shorthand string
	neutral         string // the value that asks for nothing; empty for a switch
	refusal         string // empty if ignoring the flag is harmless
}

func addForeignFlags(cmd *cobra.Command, foreign ...foreignFlag) {
	flags := cmd.Flags()
	for _, f := range foreign {
		if f.neutral == "" {
			flags.BoolP(f.name, f.shorthand, false, "")
		} else {
			flags.StringP(f.name, f.shorthand, f.neutral, "")
		}
		flags.Lookup(f.name).Hidden = true
	}
	cmd.PreRunE = func(*cobra.Command, []string) error {
		for _, f := range foreign {
			if flag := flags.Lookup(f.name); f.refusal != "" && flag.Value.String() != flag.DefValue {
				return fmt.Errorf("%s is not supported: %s", flagName(flag), f.refusal)
			}
		}
		return nil
	}
}

var tosFlag = foreignFlag{name: "tos", shorthand: "Q", neutral: "0", refusal: "Weft has one type of service; leave it out"}

func flagName(flag *pflag.Flag) string {
	if flag.Shorthand == "" {
		return "--" + flag.Name
	}
	return fmt.Sprintf("-%s (--%s)", flag.Shorthand, flag.Name)
}

// explainFlagError replaces package strconv's words for a bad value with what to write.
func explainFlagError(err error) error {
	invalid, isInvalid := errors.AsType[*pflag.InvalidValueError](err)
	number, isNumber := errors.AsType[*strconv.NumError](err)
	if !isInvalid || !isNumber {
		return err
	}
	advice := "write a whole number, in digits alone"
	switch kind := invalid.GetFlag().Value.Type(); {
	case kind == "bool":
		advice = "write true or false"
	case kind == "uint16":
		advice = fmt.Sprintf("write a whole number from 0 to %d", math.MaxUint16)
	case errors.Is(number, strconv.ErrRange):
		advice = "the number is out of range"
	}
	return fmt.Errorf("%s is %q; %s", flagName(invalid.GetFlag()), number.Num, advice)
}

// checkAgreement refuses the peer's options if they contradict a flag given to this end, which would else be silently overruled.
func checkAgreement(given, proposed *pflag.FlagSet, ourRole, theirRole string) error {
	var conflicts []string
	proposed.VisitAll(func(theirs *pflag.Flag) {
		if ours := given.Lookup(theirs.Name); ours.Changed && ours.Value.String() != theirs.Value.String() {
			conflicts = append(conflicts, fmt.Sprintf("%s is %v at the %s but %v at the %s", flagName(ours), ours.Value, ourRole, theirs.Value, theirRole))
		}
	})
	if conflicts == nil {
		return nil
	}
	return fmt.Errorf("%s; give both the same, or give options to the %s only", strings.Join(conflicts, ", and "), theirRole)
}
