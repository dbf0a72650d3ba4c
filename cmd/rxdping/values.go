package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
)

// A value is a flag that is read by a function. Its errors give an example, and
// flagError adds the flag's name.
type value[T any] struct {
	to    *T
	kind  string
	parse func(string) (T, error)
}

func (v value[T]) Type() string { return v.kind }

func (v value[T]) Set(s string) (err error) {
	*v.to, err = v.parse(s)
	return err
}

// String returns the default that --help shows. It is empty for a zero value,
// so that --help shows none.
func (v value[T]) String() string {
	if s := fmt.Sprint(*v.to); s != fmt.Sprint(*new(T)) {
		return s
	}
	return ""
}

var quantity = regexp.MustCompile(`^\s*\+?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(\S*)\s*$`)

// scale reads a number that is not negative, followed by one of the units.
func scale(s string, units map[string]float64) (float64, bool) {
	m := quantity.FindStringSubmatch(s)
	if m == nil {
		return 0, false
	}
	n, _ := strconv.ParseFloat(m[1], 64) // too large a number gives +Inf, which no range holds
	unit, ok := units[strings.ToLower(m[2])]
	return n * unit, ok
}

// whole reads a quantity as scale does, and checks that it is an integer in a range.
func whole[T ~int64](s, example string, units map[string]float64, least, most T) (T, error) {
	n, ok := scale(s, units)
	rounded := math.Round(n)
	switch {
	case !ok || math.Abs(n-rounded) > 1e-6 && n < 1000: // 1.1k may be rounded; 1.5 may not
		return 0, errors.New("want " + example)
	case rounded < float64(least) || rounded > float64(most):
		return 0, fmt.Errorf("outside %v to %v; want %s", least, most, example)
	}
	return T(rounded), nil
}

// A bare k, M or G is binary, as it is to iperf3 and dd.
var sizeUnits = map[string]float64{
	"": 1, "b": 1,
	"k": 1 << 10, "ki": 1 << 10, "kib": 1 << 10, "kb": 1e3,
	"m": 1 << 20, "mi": 1 << 20, "mib": 1 << 20, "mb": 1e6,
	"g": 1 << 30, "gi": 1 << 30, "gib": 1 << 30, "gb": 1e9,
	"t": 1 << 40, "ti": 1 << 40, "tib": 1 << 40, "tb": 1e12,
}

func parseSize(s string, least, most int64) (int64, error) {
	return whole(s, "a size in bytes, such as 1400, 64k or 1MiB", sizeUnits, least, most)
}

// parseSizes reads a list with commas between.
func parseSizes(s string) (sizes []int, err error) {
	for item := range strings.SplitSeq(s, ",") {
		n, err := parseSize(item, 0, diag.MaxSize)
		if err != nil {
			return nil, err
		}
		sizes = append(sizes, int(n))
	}
	return sizes, nil
}

// In a count or a rate, k, M or G is decimal, as it is to iperf3.
var decimalUnits = map[string]float64{"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}

// bitsPerSecond is the end of a unit such as Mbit/s. It has no "B", which means bytes.
var bitsPerSecond = regexp.MustCompile(`(bits?(/s|/sec)?|bps|b/s)\s*$`)

func parseBitRate(s string) (int64, error) {
	return whole(bitsPerSecond.ReplaceAllString(s, ""), "bits a second, such as 500k, 100M or 1Gbit/s", decimalUnits, 0, int64(maxCount))
}

const maxDuration = 10 * 365 * 24 * time.Hour

var timeUnits = map[string]float64{
	"": 1e9, "ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9, "sec": 1e9, "m": 60e9, "min": 60e9, "h": 3600e9,
}

// durationValue takes a bare number as seconds.
func durationValue(to *time.Duration, least, most time.Duration) value[time.Duration] {
	return value[time.Duration]{to, "TIME", func(s string) (time.Duration, error) {
		if d, err := time.ParseDuration(s); err == nil { // 1m30s
			s = fmt.Sprintf("%dns", d)
		}
		return whole(s, "a time, such as 2, 0.2 or 200ms", timeUnits, least, most)
	}}
}

// parseShare reads a percentage or a fraction. It refuses a bare 1 or 5, which
// could be meant as either.
func parseShare(s string) (float64, error) {
	n, ok := scale(s, map[string]float64{"": 1, "%": 0.01})
	if !ok || n > 1 || n == 1 && !strings.Contains(s, "%") {
		return 0, errors.New("want a share from 0% to 100%, such as 5% or 0.05")
	}
	return n, nil
}

func countValue[T int | uint64](to *T, least, most int64) value[T] {
	return value[T]{to, "N", func(s string) (T, error) {
		n, err := whole(s, "a whole number, such as 5, 1000 or 1e4", decimalUnits, least, most)
		return T(n), err
	}}
}

// maxCount is where a float64 stops holding every integer.
const maxCount = 1 << 53

func choiceValue[T ~string](to *T, choices ...T) value[T] {
	return value[T]{to, "NAME", func(s string) (T, error) {
		if choice := T(strings.ToLower(strings.TrimSpace(s))); slices.Contains(choices, choice) {
			return choice, nil
		}
		return "", errors.New("want " + oneOf(choices))
	}}
}

func oneOf[T ~string](choices []T) string {
	last := len(choices) - 1
	return fmt.Sprintf("%s or %s", strings.Join(strings.Fields(listText(choices[:last])), ", "), choices[last])
}

// listText returns the items with a space between each two.
func listText[T any](items []T) string { return strings.Trim(fmt.Sprint(items), "[]") }

// textValue refuses an empty value, which is how an unset shell variable
// arrives, and would otherwise pass for a flag that was not given.
func textValue(to *string, kind, example string) value[string] {
	return value[string]{to, kind, func(s string) (string, error) {
		if s == "" {
			return "", errors.New("want " + example)
		}
		return s, nil
	}}
}

// parseDSCP takes a number in decimal or with 0x, or a name of RFC 2474, 2597, 3246 or 8622.
func parseDSCP(s string) (int, error) {
	s, base := strings.ToLower(strings.TrimSpace(s)), 10
	switch {
	case s == "ef":
		return 46, nil
	case s == "le":
		return 1, nil
	case dscpClass.MatchString(s): // The class takes the high three bits, and the precedence for dropping the next two.
		s += "0"
		return int(s[2]-'0')<<3 | int(s[3]-'0')<<1, nil
	case strings.HasPrefix(s, "0x"):
		s, base = s[len("0x"):], 16
	}
	code, err := strconv.ParseUint(s, base, 6)
	if err != nil {
		return 0, errors.New("want a code point from 0 to 63, or a name such as af31, cs5 or ef")
	}
	return int(code), nil
}

var dscpClass = regexp.MustCompile(`^(cs[0-7]|af[1-4][1-3])$`)

func sizeValue(to *int64, least, most int64) value[int64] {
	return value[int64]{to, "SIZE", func(s string) (int64, error) { return parseSize(s, least, most) }}
}
