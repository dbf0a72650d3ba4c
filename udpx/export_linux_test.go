package udpx

import "golang.org/x/sys/unix"

// BreakGSO makes the kernel refuse l's trains: it segments nothing unchecksummed.
func BreakGSO(l Link) error { return l.(*socketLink).set(unix.SOL_SOCKET, unix.SO_NO_CHECK, 1) }

// MendGSO undoes BreakGSO.
func MendGSO(l Link) error { return l.(*socketLink).set(unix.SOL_SOCKET, unix.SO_NO_CHECK, 0) }

// AgeGSORefusals makes it time for l to try GSO again.
func AgeGSORefusals(l Link) { l.(*socketLink).tx.noGSO.expires = 0 }
