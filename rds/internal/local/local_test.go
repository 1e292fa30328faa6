package local

import "testing"

func FuzzParseHello(f *testing.F) {
	for _, seed := range []string{"rds2 127.0.0.1:4000", "rds2 [::1]:2", "rds2 [::ffff:127.0.0.1]:4000", "rds2 127.0.0.1:0", "map2 127.0.0.1:4000", "rds1 x", ""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, hello []byte) {
		from, _, err := parseHello(hello)
		if err != nil {
			return
		}
		if again, _, err := parseHello([]byte(helloPrefix + from.String())); again != from || err != nil || from.Port() < 2 || from.Addr().Is4In6() {
			t.Fatalf("%q gave %v, then %v, %v", hello, from, again, err)
		}
	})
}
