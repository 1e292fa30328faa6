package launch

import (
	"os"
	"path/filepath"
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
func defaultVariables(lookupEnv func(string) (string, bool), parameters map[string]string) (variables []Variable) {
	for _, v := range defaults {
		inFile, isInFile := parameters[strings.TrimPrefix(v.Name, mcaPrefix)]
		// mpi.c sees only the environment, and would take the lack of this variable for a choice of BTL.
		if v.Name == mcaPrefix+"btl" && strings.HasPrefix(inFile, "^") {
			v.Value, isInFile = inFile, false
		}
		if value, isSet := lookupEnv(v.Name); isSet && value == v.Value || !isSet && !isInFile {
			variables = append(variables, v)
		}
	}
	return variables
}

// sanitizerVariable lets AddressSanitizer start behind the preloaded libraries. The default in
// dropin/shim/preload/sanitizer.c does too, but yields to a program's own __asan_default_options.
func sanitizerVariable(getenv func(string) string) Variable {
	const name, option = "ASAN_OPTIONS", "verify_asan_link_order=0"
	options := getenv(name)
	if !strings.HasPrefix(options, option) {
		options = strings.TrimSuffix(option+":"+options, ":")
	}
	return Variable{name, options}
}

// valgrindVariables names the suppressions for Go's runtime, if they are there: Valgrind stops at a missing file.
func valgrindVariables(libraryDir string, getenv func(string) string) []Variable {
	const name = "VALGRIND_OPTS"
	path := filepath.Join(libraryDir, "valgrind.supp")
	if _, err := os.Stat(path); err != nil {
		return nil
	}
	option, options := "--suppressions="+path, getenv(name)
	if !strings.Contains(options, option) {
		options = strings.TrimSpace(option + " " + options)
	}
	return []Variable{{name, options}}
}

// userMCAParameters returns what the user's file for Open MPI sets, which the environment would override.
func userMCAParameters() map[string]string {
	home, err := os.UserHomeDir()
	if err != nil {
		return nil
	}
	text, _ := os.ReadFile(filepath.Join(home, ".openmpi", "mca-params.conf")) // few users have one
	return parseMCAParameters(string(text))
}

func parseMCAParameters(text string) map[string]string {
	parameters := map[string]string{}
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		if name, value, isSetting := strings.Cut(line, "="); isSetting {
			parameters[strings.TrimSpace(name)] = strings.TrimSpace(value)
		}
	}
	return parameters
}
