package launch

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const mcaPrefix = "OMPI_MCA_"

// defaults make other software choose the device. Each yields to the user's own setting.
//
// No PML is named weft, so excluding it allows them all, in words that can be told from a user's.
// By that dropin/shim/preload/mpi.c turns UCX off if a BTL is chosen later, as by mpirun --mca.
var defaults = []Variable{
	// Debian's configuration excludes UCX, and UCX's PML yields unless the adapter is Mellanox's.
	{mcaPrefix + "pml", "^weft"},
	{mcaPrefix + "opal_common_ucx_tls", "any"},
	{mcaPrefix + "opal_common_ucx_devices", "any"},
	{"UCX_TLS", "rc_verbs,ud_verbs,self"},
	// UCX 1.22's strong fence reads with a key that only Mellanox's adapters have. The weak one is
	// enough for one device, but older releases would warn that they do not know the variable.
	{"UCX_FENCE_MODE", "weak"},
	{"UCX_WARN_UNUSED_ENV_VARS", "n"},

	// UCX would listen on one port number with both the connection manager and TCP, whose ports are the same here.
	{"UCX_SOCKADDR_TLS_PRIORITY", "rdmacm"},

	// For pml=ob1, and for an Open MPI built without UCX: this leaves openib and self.
	{mcaPrefix + "btl", "^vader,sm,smcuda,tcp,uct,ofi,usnic"},
	{mcaPrefix + "btl_openib_allow_ib", "1"},
	{mcaPrefix + "btl_openib_warn_no_device_params_found", "0"},
}

// defaultVariables leaves out what the user has set, in the environment or among Open MPI's parameters.
// It keeps what an outer weft run has set, so that weft env prints the same there.
func defaultVariables(lookupEnv func(string) (string, bool), parameters []string) []Variable {
	return slices.DeleteFunc(slices.Clone(defaults), func(v Variable) bool {
		if value, isSet := lookupEnv(v.Name); isSet {
			return value != v.Value
		}
		return slices.Contains(parameters, strings.TrimPrefix(v.Name, mcaPrefix))
	})
}

// userMCAParameters names what the user's file for Open MPI sets, which the environment would override.
func userMCAParameters() []string {
	home, err := os.UserHomeDir()
	if err != nil {
		return nil
	}
	text, _ := os.ReadFile(filepath.Join(home, ".openmpi", "mca-params.conf")) // few users have one
	return parseMCAParameters(string(text))
}

func parseMCAParameters(text string) (names []string) {
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		if name, _, isSetting := strings.Cut(line, "="); isSetting {
			names = append(names, strings.TrimSpace(name))
		}
	}
	return names
}
