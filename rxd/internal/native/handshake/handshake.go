// Package handshake has the steps by which two endpoints open a session.
//
//   - Cookies prove an initiator's address, and cost the responder no state.
//   - Retries and Refusals tell an initiator when to repeat its Hello, and when to give up.
//   - NoiseInitiator and NoiseResponder agree on keys under a shared secret.
//   - TLS does so with certificates, in a Dialer on one side and an acceptor on the other.
//
// It knows no session, and has no clock or socket. It is told the time, and gives
// its caller what to send and what has been agreed.
package handshake

import (
	"encoding/binary"

	"github.com/udpfab/udpfab/internal/wire"
)

// version counts the forms of the handshake, which a new version of the wire need not change.
const version = 1

// Prologue binds a handshake to the header of its Hello.
func Prologue(id uint64, from, to uint8) []byte {
	return append(binary.LittleEndian.AppendUint64([]byte("udpfab rxd"), id), version, from, to)
}

// Keys are a handshake's result, as one side sees it.
type Keys struct{ Send, Recv [wire.KeyLen]byte }
