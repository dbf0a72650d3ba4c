// Package handshake has the steps by which two endpoints open a session.
//
//   - Cookies prove an initiator's address, and cost the responder no state.
//   - WriteHello and ReadHello agree on keys under a shared secret.
//   - An Exchange does so with certificates, and TLS holds those of an endpoint.
//
// It knows no session, and has no clock or socket. It is told the time, and gives
// its caller what to send and what has been agreed.
package handshake

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
	"io"

	"github.com/flynn/noise"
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

// The handshake is Noise_NNpsk0_25519_AESGCM_SHA256.
var suite = noise.NewCipherSuite(noise.DH25519, noise.CipherAESGCM, noise.HashSHA256)

func newHandshake(initiator bool, secret, prologue []byte, random io.Reader) *noise.HandshakeState {
	hs, err := noise.NewHandshakeState(noise.Config{
		CipherSuite: suite, Pattern: noise.HandshakeNN, Initiator: initiator,
		PresharedKey: secret, PresharedKeyPlacement: 0, Prologue: prologue, Random: random,
	})
	if err != nil {
		panic(err) // Open has checked the secret's length.
	}
	return hs
}

// WriteHello returns the first message. finish reads the second, and returns no keys if that is not authentic.
func WriteHello(secret, prologue, payload []byte, random io.Reader) (first []byte, finish func([]byte) ([]byte, *Keys)) {
	var ephemeral [32]byte
	_, _ = io.ReadFull(random, ephemeral[:]) // An endpoint's source never fails.
	start := func() (*noise.HandshakeState, []byte) {
		hs := newHandshake(true, secret, prologue, bytes.NewReader(ephemeral[:]))
		message, _, _, err := hs.WriteMessage(nil, payload)
		if err != nil {
			panic(err) // The payload is short, and the reader has enough.
		}
		return hs, message
	}
	hs, first := start()
	return first, func(second []byte) ([]byte, *Keys) {
		theirs, a, b, err := hs.ReadMessage(nil, second)
		if err != nil {
			hs, _ = start() // A forged Welcome must not spoil the state for the real one.
			return nil, nil
		}
		return theirs, &Keys{Send: a.UnsafeKey(), Recv: b.UnsafeKey(), Secret: secret}
	}
}

// ReadHello tries the first message under each secret, which takes no Diffie-Hellman. If one
// fits, answer is not nil. That returns the second message, or no keys if the peer's public key is bad.
func ReadHello(secrets [][]byte, prologue, message []byte, random io.Reader) (payload []byte, answer func([]byte) ([]byte, *Keys)) {
	for _, secret := range secrets {
		hs := newHandshake(false, secret, prologue, random)
		if payload, _, _, err := hs.ReadMessage(nil, message); err == nil {
			return payload, func(ours []byte) ([]byte, *Keys) {
				second, a, b, err := hs.WriteMessage(nil, ours)
				if err != nil {
					return nil, nil
				}
				return second, &Keys{Send: b.UnsafeKey(), Recv: a.UnsafeKey(), Secret: secret}
			}
		}
	}
	return nil, nil
}
