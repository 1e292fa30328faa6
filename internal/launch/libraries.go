package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	dropinLibrary = "libweft-dropin.so"
	engineLibrary = "libweft-engine.so"
)

var preloadedLibraries = []string{dropinLibrary, "libibverbs.so.1", "librdmacm.so.1"}

// The loader splits its lists at these, or expands them, and has no way to quote.
const loaderSpecials = " :;$"

// findLibraries returns the directory of the libraries that belong to an executable, whose path holds no links.
func findLibraries(executable string) (string, error) {
	beside := filepath.Dir(executable)
	installed := filepath.Join(beside, "..", "lib", "weft")
	for _, dir := range []string{installed, beside} {
		if _, err := os.Stat(filepath.Join(dir, dropinLibrary)); err == nil {
			return dir, checkLibraries(dir)
		}
	}
	return "", fmt.Errorf("%s is in neither %s nor %s; go build and go install do not make the libraries: "+
		"in Weft's source, run `make` and use bin/weft, or `make install PREFIX=DIR` (they need gcc, libibverbs-dev and librdmacm-dev)",
		dropinLibrary, installed, beside)
}

func checkLibraries(dir string) error {
	if i := strings.IndexAny(dir, loaderSpecials); i >= 0 {
		return fmt.Errorf("the libraries are in %q, and the dynamic loader cannot take a path with %q; move Weft, or `make install PREFIX=DIR`", dir, dir[i])
	}
	for _, name := range append([]string{engineLibrary}, preloadedLibraries...) {
		file, err := os.Open(filepath.Join(dir, name))
		if err != nil {
			return fmt.Errorf("%w; run `make` or `make install` again", err)
		}
		file.Close()
	}
	return nil
}

// loaderVariables puts the libraries in dir in the place of any that an outer weft run gave.
// The user's preloads stay first, since a sanitizer or a tracer of verbs calls has to be.
func loaderVariables(dir string, getenv func(string) string) []Variable {
	preloads := strings.FieldsFunc(getenv("LD_PRELOAD"), func(r rune) bool { return r == ' ' || r == ':' })
	weftDirs := []string{dir}
	for _, path := range preloads {
		if filepath.Base(path) == dropinLibrary {
			weftDirs = append(weftDirs, filepath.Dir(path))
		}
	}
	isWeftDir := func(dir string) bool { return slices.Contains(weftDirs, dir) }

	preloads = slices.DeleteFunc(preloads, func(path string) bool {
		return isWeftDir(filepath.Dir(path)) && slices.Contains(preloadedLibraries, filepath.Base(path))
	})
	for _, name := range preloadedLibraries {
		preloads = append(preloads, filepath.Join(dir, name))
	}
	searched := append([]string{dir}, slices.DeleteFunc(filepath.SplitList(getenv("LD_LIBRARY_PATH")), isWeftDir)...)
	return []Variable{{"LD_PRELOAD", strings.Join(preloads, ":")}, {"LD_LIBRARY_PATH", strings.Join(searched, ":")}}
}
