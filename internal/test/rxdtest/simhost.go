package rxdtest

import "github.com/udpfab/udpfab/internal/testnet/sim"

// A SimHost is a simulated host, as a driver that can turn off the express path
// of the endpoints that are opened on it.
type SimHost struct {
	*sim.Host
	NoExpress bool
}

// ExpressOff is what rxd.Open looks for in a driver.
func (h SimHost) ExpressOff() bool { return h.NoExpress }
