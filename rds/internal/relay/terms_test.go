package relay

import (
	"errors"
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

var (
	somePaths, otherPaths = []netip.Addr{netip.MustParseAddr("192.0.2.1")}, []netip.Addr{netip.MustParseAddr("192.0.2.2")}
	someAllow, otherAllow = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}, []netip.Prefix{netip.MustParsePrefix("192.0.2.0/25")}
)

func TestANodeAcceptsOnlyWhatItGives(t *testing.T) {
	for name, setting := range map[string]struct{ some, other Terms }{
		"paths":         {Terms{Paths: somePaths}, Terms{Paths: otherPaths}},
		"allowed peers": {Terms{Allow: someAllow}, Terms{Allow: otherAllow}},
		"TLS":           {Terms{Authorities: [32]byte{1}}, Terms{Authorities: [32]byte{31: 1}}},
	} {
		for _, test := range []struct {
			why                  string
			node, asked          Terms
			ordinary, standalone bool
		}{
			{"neither sets it", Terms{}, Terms{}, true, true},
			{"the same", setting.some, setting.some, true, true},
			{"different", setting.some, setting.other, false, false},
			{"only the socket sets it", Terms{}, setting.some, false, false},
			{"only the node sets it", setting.some, Terms{}, false, true},
		} {
			for lent, want := range map[bool]bool{false: test.ordinary, true: test.standalone} {
				test.node.Lent, test.node.Incarnation = lent, 7
				err := test.node.Accept(test.asked)
				if (err == nil) != want || err != nil && (!errors.Is(err, ErrSettings) || !strings.Contains(err.Error(), name)) {
					t.Errorf("%s, %s, standalone %v: got %v", name, test.why, lent, err)
				}
			}
		}
	}
}

func TestOneLentSettingExcusesNoOther(t *testing.T) {
	node := Terms{Paths: somePaths, Allow: someAllow, Lent: true}
	for _, asked := range []Terms{{Allow: otherAllow}, {Paths: somePaths, Authorities: [32]byte{1}}} {
		if err := node.Accept(asked); !errors.Is(err, ErrSettings) {
			t.Errorf("%+v: got %v", asked, err)
		}
	}
}

func TestAddKeepsWhatLaterSocketsLeaveUnset(t *testing.T) {
	var sum Terms
	for _, asked := range []Terms{{Paths: somePaths}, {Authorities: [32]byte{1}}, {Allow: someAllow}, {}} {
		sum.Add(asked)
	}
	if want := (Terms{Paths: somePaths, Allow: someAllow, Authorities: [32]byte{1}}); !reflect.DeepEqual(sum, want) {
		t.Errorf("got %+v", sum)
	}
}
