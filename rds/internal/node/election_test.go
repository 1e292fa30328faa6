package node

import (
	"errors"
	"net/netip"
	"reflect"
	"testing"

	"github.com/weft-rdma/weft/rds/internal/relay"
)

var someAuthorities = [32]byte{1}

func TestWhichUsersAHostServes(t *testing.T) {
	const root, user, other = 0, 1000, 1001
	for _, test := range []struct {
		host, guest                 uint32
		plain, ownTLS, anyLentTerms bool
	}{
		{root, root, true, true, true},
		{user, user, true, true, true},
		{user, root, true, true, true},
		{root, user, true, false, true},
		{user, other, false, false, false},
	} {
		for terms, want := range map[*relay.Terms]bool{
			{}:                             test.plain,
			{Authorities: someAuthorities}: test.ownTLS,
			{Lent: true}:                   test.anyLentTerms,
			{Lent: true, Authorities: someAuthorities}: test.anyLentTerms,
		} {
			if got := servesUser(terms, test.host, test.guest); got != want {
				t.Errorf("host %d, guest %d, TLS %v, lent %v: got %v", test.host, test.guest, terms.HasTLS(), terms.Lent, got)
			}
		}
	}
}

func TestOnlyAStandaloneNodeMayLoosenLentTerms(t *testing.T) {
	lent := relay.Terms{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}, Authorities: someAuthorities, Lent: true, Standalone: true}
	for why, test := range map[string]struct {
		offered relay.Terms
		want    error
	}{
		"an heir with the same terms": {relay.Terms{Allow: lent.Allow, Authorities: lent.Authorities, Lent: true}, nil},
		"an heir with no TLS":         {relay.Terms{Allow: lent.Allow, Lent: true}, relay.ErrSettings},
		"an heir that allows all":     {relay.Terms{Authorities: lent.Authorities, Lent: true}, relay.ErrSettings},
		"an ordinary host":            {relay.Terms{}, relay.ErrSettings},
		"a standalone node":           {relay.Terms{Lent: true, Standalone: true}, nil},
	} {
		var guest Node // whose sockets ask for nothing
		guest.terms.Store(&relay.Terms{})
		if err := guest.adopt(lent); err != nil {
			t.Fatal(err)
		}
		want := lent
		if test.want == nil {
			want = test.offered
		}
		if err := guest.adopt(test.offered); !errors.Is(err, test.want) || !reflect.DeepEqual(*guest.terms.Load(), want) {
			t.Errorf("%s: got %v, and the terms %+v", why, err, *guest.terms.Load())
		}
	}
}
