package wire

import (
	"crypto/sha256"
	"net/netip"
)

// VouchID returns what a Vouch calls a session, given its ids at the Vouch's
// sender and receiver, and the sender's address in it or else the zero value.
// It is a hash because a session's id is all that guards a plain session.
func VouchID(sender, receiver uint64, addr netip.AddrPort) uint64 {
	ip := addr.Addr().As16()
	b := le.AppendUint64(le.AppendUint64(make([]byte, 0, 34), sender), receiver)
	sum := sha256.Sum256(le.AppendUint16(append(b, ip[:]...), addr.Port()))
	return le.Uint64(sum[:]) & MaxInt
}
