package wire

import (
	"crypto/aes"
	"crypto/cipher"
)

// KeyLen is the size of a secret and of a traffic key.
const KeyLen = 32

// A Key seals the Data packets of one direction of a session, for one key phase.
type Key struct {
	aead  cipher.AEAD
	nonce [12]byte // here, so that it does not escape on every packet
}

// NewKey returns the AES-256-GCM key with the given bytes.
func NewKey(k [KeyLen]byte) *Key {
	block, _ := aes.NewCipher(k[:]) // It fails only for a wrong size.
	aead, err := cipher.NewGCM(block)
	if err != nil {
		panic(err) // AES has the right block size
	}
	return &Key{aead: aead}
}

// Next returns the key of the following phase, by the REKEY function of the
// Noise specification. Its nonce is one that no packet number reaches.
func (k *Key) Next() *Key {
	k.setNonce(0, 1<<64-1)
	var zeros [KeyLen]byte
	return NewKey([KeyLen]byte(k.aead.Seal(nil, k.nonce[:], zeros[:], nil)))
}

func (k *Key) setNonce(path uint8, number uint64) {
	k.nonce[0] = path
	le.PutUint64(k.nonce[4:], number)
}

// Seal encrypts in place the packet with header h, whose last TagLen bytes are
// room for the tag.
func (k *Key) Seal(h *Header, packet []byte) {
	k.setNonce(h.Path, h.Number)
	body := packet[HeaderLen : len(packet)-TagLen]
	k.aead.Seal(body[:0], k.nonce[:], body, packet[:HeaderLen])
}

// Open appends to dst the plaintext body of the packet with header h, and
// reports whether the packet is authentic.
func (k *Key) Open(dst []byte, h *Header, packet []byte) ([]byte, bool) {
	k.setNonce(h.Path, h.Number)
	body, err := k.aead.Open(dst, k.nonce[:], packet[HeaderLen:], packet[:HeaderLen])
	return body, err == nil
}
