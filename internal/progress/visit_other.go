//go:build !linux

package progress

import "time"

// A networkVisit makes the runtime look at the network. Here that is the
// shortest sleep that leaves it time to.
type networkVisit struct{}

func openNetworkVisit() (*networkVisit, error) { return new(networkVisit), nil }

func (*networkVisit) wait()  { time.Sleep(5 * time.Microsecond) }
func (*networkVisit) close() {}
