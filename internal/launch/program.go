package launch

import (
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

// defaultPath is where execvp looks when PATH is unset.
const defaultPath = "/bin:/usr/bin"

const isStatic = "is statically linked"

// A StartError says why a program did not start.
type StartError struct {
	Program string
	Err     error
}

func (e *StartError) Error() string { return fmt.Sprintf("%s: %v", e.Program, e.Err) }
func (e *StartError) Unwrap() error { return e.Err }

// ExitStatus is a shell's: 127 if the program was not found, and 126 if it could not be run.
func (e *StartError) ExitStatus() int {
	if errors.Is(e.Err, fs.ErrNotExist) || errors.Is(e.Err, exec.ErrNotFound) {
		return 127
	}
	return 126
}

// Exec replaces this process with a program. It returns only a [*StartError].
//
// Package syscall puts back the limit on open files that Go raised. The caller must not have
// used signal.Notify, which would undo an inherited choice to ignore SIGHUP or SIGINT.
func (p *Plan) Exec(args []string) error {
	return p.start(args, func(path string, args []string) error { return syscall.Exec(path, args, p.environ()) })
}

// start finds the program as a shell does, and gives it to execute.
func (p *Plan) start(args []string, execute func(path string, args []string) error) error {
	path, err := findProgram(args[0])
	if name, _, isSetting := strings.Cut(args[0], "="); err != nil && isSetting && !strings.Contains(name, "/") {
		err = fmt.Errorf("%w; a setting goes first, as in `%s weft run PROGRAM`", err, args[0])
	}
	if err != nil {
		return &StartError{args[0], err}
	}
	if reason := whyNoDropin(path); reason != "" {
		if reason == isStatic {
			reason += " (its dynamically linked children still get the drop-in)"
		}
		p.warn(fmt.Errorf("%s %s, so it cannot load Weft's libraries itself", path, reason))
	}
	switch err = execute(path, args); {
	case errors.Is(err, syscall.ENOEXEC) && isText(path):
		err = execute("/bin/sh", append([]string{"sh", "--", path}, args[1:]...))
	case errors.Is(err, syscall.ENOENT):
		err = fmt.Errorf("its interpreter is missing: %w", err)
	}
	if err != nil {
		return &StartError{args[0], err}
	}
	return nil
}

// findProgram differs from exec.LookPath in telling a file that may not be run from none, and in obeying a relative PATH.
func findProgram(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, checkExecutable(name)
	}
	searched, isSet := os.LookupEnv("PATH")
	if !isSet {
		searched = defaultPath
	}
	failure := exec.ErrNotFound
	for dir := range strings.SplitSeq(searched, ":") {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err != nil || info.IsDir() {
			continue
		}
		if failure = checkExecutable(path); failure == nil {
			return path, nil
		}
	}
	return "", failure
}

func checkExecutable(path string) error {
	const mayExecute = 1
	switch info, err := os.Stat(path); {
	case err != nil:
		return errors.Unwrap(err)
	case info.IsDir():
		return syscall.EISDIR
	case !info.Mode().IsRegular():
		return syscall.EACCES
	}
	return syscall.Access(path, mayExecute)
}

// isText tells a script that lacks its #! line from a binary that the kernel refuses.
func isText(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	start, err := io.ReadAll(io.LimitReader(file, 80))
	return err == nil && !strings.ContainsRune(string(start), 0)
}

// whyNoDropin says what keeps the loader from preloading into a program. It is empty if nothing is known to.
func whyNoDropin(path string) string {
	info, err := os.Stat(path)
	if self, _ := os.Stat("/proc/self/exe"); err != nil || os.SameFile(info, self) {
		return "" // weft needs no libraries
	}
	file, err := elf.Open(path)
	if err != nil {
		return "" // a script, or unreadable
	}
	defer file.Close()
	owner := info.Sys().(*syscall.Stat_t)
	native := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
	switch loader := interpreter(file); {
	case info.Mode()&fs.ModeSetuid != 0 && int(owner.Uid) != os.Getuid():
		return "is setuid"
	case info.Mode()&fs.ModeSetgid != 0 && int(owner.Gid) != os.Getgid():
		return "is setgid"
	case file.Machine != native || file.Class != elf.ELFCLASS64:
		return fmt.Sprintf("is for another architecture (%v, %v)", file.Machine, file.Class)
	case strings.Contains(loader, "ld-musl"):
		return "is linked with musl, not glibc"
	case loader == "" && !strings.HasPrefix(filepath.Base(path), "ld-linux"):
		return isStatic
	}
	return ""
}

func interpreter(file *elf.File) string {
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			path, _ := io.ReadAll(io.LimitReader(segment.Open(), syscall.PathMax))
			return string(path)
		}
	}
	return ""
}
