//go:build !linux

package udpx

import "net/netip"

// A binding follows an interface that is made anew, which only Linux reports.
type binding struct{}

func followInterface(uintptr, string, func() error, func()) *binding { return nil }

func (*binding) noteGroup(netip.Addr, string, bool) {}
func (*binding) err() error                         { return nil }
func (*binding) close()                             {}
