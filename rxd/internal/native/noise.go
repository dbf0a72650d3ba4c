package native

import (
	"bytes"
	"encoding/binary"
	"io"

	"github.com/flynn/noise"

	"github.com/udpfab/udpfab/internal/wire"
)

// The handshake is Noise_NNpsk0_25519_AESGCM_SHA256.
var suite = noise.NewCipherSuite(noise.DH25519, noise.CipherAESGCM, noise.HashSHA256)

// handshakeVersion counts the forms of the handshake, which a new version of the wire need not change.
const handshakeVersion = 1

// prologue binds a handshake to the header of its Hello.
func prologue(id uint64, from, to uint8) []byte {
	return append(binary.LittleEndian.AppendUint64([]byte("udpfab rxd"), id), handshakeVersion, from, to)
}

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

// trafficKeys are a handshake's result, as one side sees it.
type trafficKeys struct{ send, recv [wire.KeyLen]byte }

// A noiseInitiator keeps the inputs of its handshake rather than the state,
// so that a forged Welcome cannot spoil it for the real one.
type noiseInitiator struct {
	index                     int // of secret among ours
	refused                   bool
	secret, prologue, payload []byte
	ephemeral                 [32]byte
}

// start returns the first message.
func (n *noiseInitiator) start(ch *Channel, index int, prologue, payload []byte) []byte {
	*n = noiseInitiator{index: index, secret: ch.opts.Secrets[index], prologue: prologue, payload: payload}
	ch.random(n.ephemeral[:])
	_, message := n.replay()
	return message
}

func (n *noiseInitiator) replay() (*noise.HandshakeState, []byte) {
	hs := newHandshake(true, n.secret, n.prologue, bytes.NewReader(n.ephemeral[:]))
	message, _, _, err := hs.WriteMessage(nil, n.payload)
	if err != nil {
		panic(err) // The payload is short, and the reader has enough.
	}
	return hs, message
}

// finish reads the second message, and returns no keys if it is not authentic.
func (n *noiseInitiator) finish(message []byte) (payload []byte, k *trafficKeys) {
	hs, _ := n.replay()
	payload, a, b, err := hs.ReadMessage(nil, message)
	if err != nil {
		return nil, nil
	}
	return payload, &trafficKeys{send: a.UnsafeKey(), recv: b.UnsafeKey()}
}

type noiseResponder struct{ hs *noise.HandshakeState }

// read tries the first message under each secret. That takes no Diffie-Hellman.
func (n *noiseResponder) read(ch *Channel, prologue, message []byte) (payload []byte, ok bool) {
	for _, secret := range ch.opts.Secrets {
		n.hs = newHandshake(false, secret, prologue, ch.Rand)
		if payload, _, _, err := n.hs.ReadMessage(nil, message); err == nil {
			return payload, true
		}
	}
	return nil, false
}

// write returns the second message, or no keys if the peer's public key is bad.
func (n *noiseResponder) write(payload []byte) ([]byte, *trafficKeys) {
	message, a, b, err := n.hs.WriteMessage(nil, payload)
	if err != nil {
		return nil, nil
	}
	return message, &trafficKeys{send: b.UnsafeKey(), recv: a.UnsafeKey()}
}
