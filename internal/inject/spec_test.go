package inject

import (
	"math"
	"strings"
	"testing"
	"time"
)

const everything = "seed=7,delay=2ms,jitter=500us,loss=0.1%,rnr=5%,qp-error=1000,peer-death=5000,port-down=100,port-up=2s"

func TestParse(t *testing.T) {
	for text, want := range map[string]Spec{
		"":                              {},
		" OFF ":                         {},
		"loss=1%,off":                   {},
		"loss=1%,loss=0":                {},
		" Delay = 2 MS ,, LOSS= 1.5 %,": {Delay: 2 * time.Millisecond, LossPercent: 1.5},
		"seed=0x10 qp_error=64K":        {Seed: 16, QPErrorAfter: 64 << 10},
		"seed=010,jitter=3µs":           {Seed: 10, Jitter: 3 * time.Microsecond},
		"port-up=1m30s,port-down=1":     {PortDownAfter: 1, PortUpAfter: 90 * time.Second},
		everything: {
			Seed: 7, Delay: 2 * time.Millisecond, Jitter: 500 * time.Microsecond, LossPercent: 0.1, RNRPercent: 5,
			QPErrorAfter: 1000, PeerDeathAfter: 5000, PortDownAfter: 100, PortUpAfter: 2 * time.Second,
		},
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	if spec, _ := Parse(everything); spec.String() != everything {
		t.Errorf("%q is written as %q", everything, spec)
	}
}

func TestParseSaysWhatIsWrong(t *testing.T) {
	for text, want := range map[string]string{
		"lose=1%":               `no fault "lose"; the words are seed, delay, jitter, loss, rnr, qp-error, peer-death, port-down, port-up`,
		"=1":                    `no fault ""`,
		"rnr":                   `rnr is ""; it takes a share from 0% to 100%, with the sign, as in rnr=5%`,
		"loss=1":                `loss is "1"`,
		"loss=101%":             `loss is "101%"`,
		"loss=nan%":             `loss is "nan%"`,
		"delay=2":               "with its unit",
		"delay=-2ms":            `delay is "-2ms"`,
		"delay=1 0ms":           `delay is "1 0ms"`,
		"delay=61m":             "up to 1h",
		"qp-error=0":            "1 or more",
		"qp-error=2s":           "a number of requests",
		"qp-error=99999999999g": "a number of requests",
		"seed=-1":               `seed is "-1"`,
		"port-up=1s":            "port-up needs port-down",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q) gave <%v>, want it to mention %q", text, err, want)
		}
	}
}

func TestCheckRefusesWhatParseWould(t *testing.T) {
	for _, spec := range []Spec{{Delay: -1}, {Jitter: 2 * time.Hour}, {LossPercent: math.NaN()}, {RNRPercent: -1}, {PortUpAfter: 1}} {
		if spec.Check() == nil {
			t.Errorf("%v passes", spec)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range []string{everything, "off", " Delay = 1.5 µs qp_error=1K", "loss=.0000001%", "delay=1m0.5s"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		spec, err := Parse(text)
		if err != nil {
			return
		}
		if again, err := Parse(spec.String()); again != spec || err != nil {
			t.Fatalf("%q is written as %q, which reads as %v, %v", text, spec, again, err)
		}
	})
}
