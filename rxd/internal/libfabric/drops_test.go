package libfabric_test

import (
	"syscall"
	"testing"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestRefusedSendsAreCounted(t *testing.T) {
	a, b := newWorld(t, 1, extended).pair(rxd.Config{})
	const refusals = 2
	left := refusals
	a.host.SendError = func(udpx.Route, int) error {
		if left == 0 {
			return nil
		}
		left--
		return syscall.EPERM
	}
	exchange(a, b)
	if got := a.Stats().Drops["send_failed"]; got != refusals {
		t.Errorf("got %d send_failed drops, want %d", got, refusals)
	}
}
