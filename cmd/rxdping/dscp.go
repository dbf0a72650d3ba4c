package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// dscpNames returns the code points of RFC 2474, 2597, 3246 and 8622.
func dscpNames() map[string]int {
	names := map[string]int{"ef": 46, "le": 1}
	for class := range 8 {
		names[fmt.Sprintf("cs%d", class)] = 8 * class
	}
	for class := 1; class <= 4; class++ {
		for drop := 1; drop <= 3; drop++ {
			names[fmt.Sprintf("af%d%d", class, drop)] = 8*class + 2*drop
		}
	}
	return names
}

// parseDSCP takes a name, or a number in decimal or with 0x.
func parseDSCP(s string) (int, error) {
	s = strings.ToLower(strings.TrimSpace(s))
	if code, ok := dscpNames()[s]; ok {
		return code, nil
	}
	base := 10
	if digits, ok := strings.CutPrefix(s, "0x"); ok {
		s, base = digits, 16
	}
	code, err := strconv.ParseUint(s, base, 6)
	if err != nil {
		return 0, errors.New("want a code point from 0 to 63, or a name such as af31, cs5 or ef")
	}
	return int(code), nil
}
