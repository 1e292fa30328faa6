package cli

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/internal/testcert"
)

// These runs need a certificate for two addresses, which the scripts cannot make.
func TestStressLoopbackHonoursNodeFlags(t *testing.T) {
	t.Parallel()
	a, b, c := unusedLoopback(), unusedLoopback(), unusedLoopback()
	ca, dir := testcert.NewCA(t), t.TempDir()
	for name, tc := range map[string]struct {
		flags []string
		ok    bool
		want  string
	}{
		"all of them": {
			append(ca.Issue(a, b).Write(dir, "both").Flags(), "--allow", a.String()+","+b.String(), "--path", c.String()), true, "from " + b.String(),
		},
		"another authority": {
			append(ca.Issue(unusedLoopback(), unusedLoopback()).Trusting(testcert.NewCA(t)).Write(dir, "stranger").Flags(), "--timeout", "2"), false, "certificate",
		},
		"a certificate for one": {ca.Issue(a).Write(dir, "one").Flags(), false, "needs two addresses"},
		"only other hosts":      {[]string{"--allow", "192.0.2.0/24"}, false, "needs two addresses"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			args := slices.Concat([]string{"rds-stress", "--loopback", "-T", "1", "-D", "8K"}, tc.flags)
			out, err := exec.CommandContext(t.Context(), "weft", args...).CombinedOutput()
			if (err == nil) != tc.ok || !strings.Contains(string(out), tc.want) {
				t.Errorf("%v; want %q in:\n%s", err, tc.want, out)
			}
		})
	}
}
