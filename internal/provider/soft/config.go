package soft

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/internal/sock"
)

// Config is verbs.Config, which documents it.
type Config struct {
	Addr                string
	DisableSharedMemory bool
	DisableDirectCopy   bool
	MPARevision         int
	AssumeRFC7306       bool
	Faults              inject.Spec
	Logger              *slog.Logger
}

// complete applies the environment and the defaults, and returns the device's IP address, if it has one.
func (cfg *Config) complete() (ip netip.Addr, err error) {
	sharedMemory, shmErr := settings.SharedMemory()
	direct, directErr := settings.DirectCopy()
	rfc7306, rfcErr := settings.Switch("WEFT_RFC7306", false)
	if err := cmp.Or(shmErr, directErr, rfcErr); err != nil {
		return ip, err
	}
	cfg.DisableSharedMemory = cfg.DisableSharedMemory || !sharedMemory
	cfg.DisableDirectCopy = cfg.DisableDirectCopy || !direct
	cfg.AssumeRFC7306 = cfg.AssumeRFC7306 || rfc7306
	if cfg.Logger == nil {
		if cfg.Logger, err = settings.Logger(); err != nil {
			return ip, err
		}
	}
	if err := cfg.completeRevision(); err != nil {
		return ip, err
	}
	name := "Config.Addr"
	if cfg.Addr == "" {
		name, cfg.Addr = "WEFT_ADDR", settings.Text("WEFT_ADDR")
	}
	switch {
	case cfg.Addr != "":
		if ip, err = sock.FindLocal(cfg.Addr); err != nil {
			return ip, fmt.Errorf("%s is %q: %w", name, cfg.Addr, err)
		}
	case cfg.DisableSharedMemory:
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return ip, nil
}

func (cfg *Config) completeRevision() error {
	switch text := settings.Text("WEFT_MPA_REVISION"); {
	case cfg.MPARevision == 1 || cfg.MPARevision == 2:
	case cfg.MPARevision != 0:
		return fmt.Errorf("MPARevision is %d; it must be 1 or 2", cfg.MPARevision)
	case text == "" || text == "2":
		cfg.MPARevision = 2
	case text == "1":
		cfg.MPARevision = 1
	default:
		return fmt.Errorf("WEFT_MPA_REVISION is %q; set it to 1 or 2", text)
	}
	return nil
}

// adapter returns what the device's faults strike, or nil if it has none.
func (cfg *Config) adapter() (*inject.Adapter, error) {
	if cfg.Faults != (inject.Spec{}) {
		if err := cfg.Faults.Check(); err != nil {
			return nil, fmt.Errorf("Config.Faults: %w", err)
		}
		return inject.NewAdapter(cfg.Faults), nil
	}
	spec, err := inject.Parse(settings.Text("WEFT_FAULT"))
	switch {
	case err != nil:
		return nil, fmt.Errorf("WEFT_FAULT: %w", err)
	case spec == inject.Spec{}:
		return nil, nil
	}
	return inject.ProcessAdapter(spec), nil
}
