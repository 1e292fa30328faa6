//go:build interop

package dropin

import "testing"

func TestProgramsRunWithoutPrivilege(t *testing.T) {
	eachLayout(t, func(t *testing.T, _, s site) {
		r := s.withoutWeft().run(t, "sh", "-ec", `touch here "$HOME/home" "$TMPDIR/tmp"; grep -E 'Uid|CapEff' /proc/self/status`)
		r.printed(t, `Uid:(\s+65534){4}\nCapEff:\s+0+\n`)
	})
}
