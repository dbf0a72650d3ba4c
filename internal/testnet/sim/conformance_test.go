package sim_test

import (
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/udpx"
)

func TestConformance(t *testing.T) {
	for _, first := range []string{"10.0.0.1", "fd00::1"} {
		for _, noOffload := range []bool{false, true} {
			t.Run(fmt.Sprint(first, ",NoOffload=", noOffload), func(t *testing.T) {
				linktest.Run(t, func(t *testing.T) linktest.Pair {
					n, addr := sim.New(1), netip.MustParseAddr(first)
					a, b := n.NewHost(addr), n.NewHost(addr.Next())
					a.NoOffload, b.NoOffload = noOffload, noOffload
					return linktest.Pair{
						A:         running{linktest.Open(t, a, udpx.LinkConfig{}), n},
						B:         running{linktest.Open(t, b, udpx.LinkConfig{}), n},
						Simulated: true,
						Allocates: raceDetector(), // under it, sync.Pool discards at random
					}
				})
			})
		}
	}
}

func raceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// A running link lets time pass whenever it is polled.
type running struct {
	udpx.Link
	net *sim.Network
}

func (l running) Recv(pkts []udpx.Packet) (int, error) {
	l.net.Run(sim.DefaultDelay)
	return l.Link.Recv(pkts)
}
