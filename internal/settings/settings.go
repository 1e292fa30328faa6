// Package settings reads the environment variables that all of Weft obeys.
package settings

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
)

// Text returns a variable, without the space around it.
func Text(name string) string { return strings.TrimSpace(os.Getenv(name)) }

func lookup(name string) string { return strings.ToLower(Text(name)) }

// Switch returns a variable that is on or off.
func Switch(name string, unset bool) (bool, error) {
	switch value := lookup(name); value {
	case "":
		return unset, nil
	case "on", "1", "true", "yes":
		return true, nil
	case "off", "0", "false", "no":
		return false, nil
	default:
		return false, fmt.Errorf("%s is %q; set it to on or off", name, value)
	}
}

// SharedMemory reports whether WEFT_SHM allows shared memory, as it does when unset.
func SharedMemory() (bool, error) { return Switch("WEFT_SHM", true) }

// DirectCopy reports whether WEFT_DIRECT allows copies into other processes, as it does when unset.
func DirectCopy() (bool, error) { return Switch("WEFT_DIRECT", true) }

// Logger returns the logger that WEFT_LOG asks for, which is silent when it is unset.
func Logger() (*slog.Logger, error) {
	value := lookup("WEFT_LOG")
	if value == "" || value == "off" {
		return slog.New(slog.DiscardHandler), nil
	}
	var level slog.Level
	if level.UnmarshalText([]byte(value)) != nil {
		return nil, fmt.Errorf("WEFT_LOG is %q; set it to debug, info, warn, error or off", value)
	}
	return slog.New(slog.NewTextHandler(Stderr, &slog.HandlerOptions{Level: level})), nil
}
