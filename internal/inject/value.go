package inject

import (
	"math/bits"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// A value is what follows a word's equals sign.
type value interface {
	parse(text string) (ok bool) // text is in lower case, with no space around it
	valid() bool
	isZero() bool
	wanted() string // for errors
	String() string
}

// cutUnit splits "2 ms" or "2ms" after its first number.
func cutUnit(text string) (number, unit string) {
	unit = strings.TrimLeftFunc(text, func(r rune) bool { return r == '.' || unicode.IsDigit(r) })
	return text[:len(text)-len(unit)], strings.TrimSpace(unit)
}

type seed uint64

func (s *seed) parse(text string) bool {
	base := 10
	if digits, isHex := strings.CutPrefix(text, "0x"); isHex {
		text, base = digits, 16
	}
	n, err := strconv.ParseUint(text, base, 64)
	*s = seed(n)
	return err == nil
}

func (s *seed) valid() bool    { return true }
func (s *seed) isZero() bool   { return *s == 0 }
func (s *seed) wanted() string { return "a whole number of up to 64 bits" }
func (s *seed) String() string { return strconv.FormatUint(uint64(*s), 10) }

// A count of requests is never typed as 0, which would read as "at once" and mean "never".
type count uint64

var countUnits = map[string]uint64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

func (c *count) parse(text string) bool {
	number, unit := cutUnit(text)
	n, err := strconv.ParseUint(number, 10, 64)
	overflow, n := bits.Mul64(n, countUnits[unit])
	*c = count(n)
	return err == nil && overflow == 0 && n > 0
}

func (c *count) valid() bool    { return true }
func (c *count) isZero() bool   { return *c == 0 }
func (c *count) wanted() string { return "a number of requests, 1 or more" }
func (c *count) String() string { return strconv.FormatUint(uint64(*c), 10) }

type duration time.Duration

const maxDuration = duration(time.Hour)

func (d *duration) parse(text string) bool {
	number, unit := cutUnit(text)
	if unit != "" && unicode.IsDigit(rune(unit[0])) { // two numbers, which must not be joined
		return false
	}
	parsed, err := time.ParseDuration(number + unit)
	*d = duration(parsed)
	return err == nil
}

func (d *duration) valid() bool    { return *d >= 0 && *d <= maxDuration }
func (d *duration) isZero() bool   { return *d == 0 }
func (d *duration) wanted() string { return "a time of up to 1h, with its unit" }
func (d *duration) String() string { return strings.Replace(time.Duration(*d).String(), "µ", "u", 1) }

// A percent needs its sign, since a bare 1 might mean 1% or all.
type percent float64

func (p *percent) parse(text string) bool {
	number, unit := cutUnit(text)
	f, err := strconv.ParseFloat(number, 64)
	*p = percent(f)
	return err == nil && (unit == "%" || unit == "" && f == 0)
}

func (p *percent) valid() bool    { return *p >= 0 && *p <= 100 }
func (p *percent) isZero() bool   { return *p == 0 }
func (p *percent) wanted() string { return "a share from 0% to 100%, with the sign" }
func (p *percent) String() string { return strconv.FormatFloat(float64(*p), 'f', -1, 64) + "%" }
