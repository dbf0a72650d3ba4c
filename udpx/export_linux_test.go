package udpx

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// RefuseReopening keeps links from following their interfaces until the test ends.
func RefuseReopening(t *testing.T, err error) {
	reopen = func(socketConfig) (socket, error) { return nil, err }
	t.Cleanup(func() { reopen = socketConfig.open })
}

// BreakGSO makes the kernel refuse l's trains: it segments nothing unchecksummed.
func BreakGSO(l Link) error { return ownSocket(l).set(unix.SOL_SOCKET, unix.SO_NO_CHECK, 1) }

// MendGSO undoes BreakGSO.
func MendGSO(l Link) error { return ownSocket(l).set(unix.SOL_SOCKET, unix.SO_NO_CHECK, 0) }

// AgeGSORefusals makes it time for l to try GSO again.
func AgeGSORefusals(l Link) { ownSocket(l).tx.noGSO = hostnet.Cache[netip.Addr, struct{}]{} }

func ownSocket(l Link) *socketLink {
	return l.(*portLink).socket.(*socketLink)
}
