package handshake

import (
	"bytes"
	"io"

	"github.com/flynn/noise"
)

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

// A NoiseInitiator keeps the inputs of its handshake beside the state, so that
// a forged Welcome cannot spoil it for the real one.
type NoiseInitiator struct {
	secret, prologue, payload []byte
	ephemeral                 [32]byte
	hs                        *noise.HandshakeState
}

// Start returns the first message.
func (n *NoiseInitiator) Start(secret, prologue, payload []byte, random io.Reader) []byte {
	*n = NoiseInitiator{secret: secret, prologue: prologue, payload: payload}
	_, _ = io.ReadFull(random, n.ephemeral[:]) // An endpoint's source never fails.
	return n.restart()
}

func (n *NoiseInitiator) restart() []byte {
	n.hs = newHandshake(true, n.secret, n.prologue, bytes.NewReader(n.ephemeral[:]))
	message, _, _, err := n.hs.WriteMessage(nil, n.payload)
	if err != nil {
		panic(err) // The payload is short, and the reader has enough.
	}
	return message
}

// Finish reads the second message, and returns no keys if it is not authentic.
func (n *NoiseInitiator) Finish(message []byte) (payload []byte, k *Keys) {
	payload, a, b, err := n.hs.ReadMessage(nil, message)
	if err != nil {
		n.restart()
		return nil, nil
	}
	return payload, &Keys{Send: a.UnsafeKey(), Recv: b.UnsafeKey(), Secret: n.secret}
}

// A NoiseResponder answers one first message.
type NoiseResponder struct {
	hs     *noise.HandshakeState
	secret []byte
}

// Read tries the first message under each secret. That takes no Diffie-Hellman.
func (n *NoiseResponder) Read(secrets [][]byte, prologue, message []byte, random io.Reader) (payload []byte, ok bool) {
	for _, secret := range secrets {
		n.hs, n.secret = newHandshake(false, secret, prologue, random), secret
		if payload, _, _, err := n.hs.ReadMessage(nil, message); err == nil {
			return payload, true
		}
	}
	return nil, false
}

// Write returns the second message, or no keys if the peer's public key is bad.
func (n *NoiseResponder) Write(payload []byte) ([]byte, *Keys) {
	message, a, b, err := n.hs.WriteMessage(nil, payload)
	if err != nil {
		return nil, nil
	}
	return message, &Keys{Send: b.UnsafeKey(), Recv: a.UnsafeKey(), Secret: n.secret}
}
