// Package handshake has the steps by which two endpoints open a session.
//
//   - Cookies prove an initiator's address, and cost the responder no state.
//   - Retries and Refusals tell an initiator when to repeat its Hello, and when to give up.
//   - NoiseInitiator and NoiseResponder agree on keys under a shared secret.
//   - An Exchange does so with certificates, and TLS holds those of an endpoint.
//
// It knows no session, and has no clock or socket. It is told the time, and gives
// its caller what to send and what has been agreed.
package handshake

import (
	"crypto/sha256"
	"crypto/subtle"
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
type Keys struct {
	Send, Recv [wire.KeyLen]byte
	Secret     []byte // that both sides have shown; nil with certificates
}

// Binding returns a number that only the two ends of the handshake know, and that
// tells nothing of the keys. It lets a later handshake speak of this very session.
func (k *Keys) Binding() uint64 {
	var both [wire.KeyLen]byte
	subtle.XORBytes(both[:], k.Send[:], k.Recv[:])
	sum := sha256.Sum256(both[:])
	return binary.LittleEndian.Uint64(sum[:])
}
