package main

import (
	"testing"

	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/udpx"
)

func TestDSCPReachesTheDriver(t *testing.T) {
	const refused = -1
	for text, want := range map[string]int{
		"0": 0, "26": 26, "026": 26, "63": 63, "0x2e": 46, "EF": 46, "le": 1, "cs0": 0, "af31": 26, "af43": 38, "cs7": 56,
		"64": refused, "-1": refused, "af44": refused, "cs8": refused, "": refused, "0x": refused,
	} {
		var f endpointFlags
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		f.register(flags)
		got := refused
		if flags.Set("dscp", text) == nil {
			d, _ := f.driver()
			got = d.(udpx.Sockets).DSCP
		}
		if got != want {
			t.Errorf("--dscp %q gives %d, want %d", text, got, want)
		}
	}
}
