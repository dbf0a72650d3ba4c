package handshake

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// CookieLifetime is how long a cookie is valid.
const CookieLifetime = 10 * time.Second

// Cookies is the random key that makes and checks the cookies of one endpoint.
type Cookies [32]byte

// Make returns what proves that from can receive: when it was made, and a MAC.
func (k *Cookies) Make(now clock.Instant, from channel.Address, id uint64) (c [wire.CookieLen]byte) {
	b := binary.LittleEndian.AppendUint64(make([]byte, 0, 64), uint64(now))
	b, _ = from.AppendBinary(binary.LittleEndian.AppendUint64(b, id)) // It cannot fail.
	mac := hmac.New(sha256.New, k[:])
	mac.Write(b)
	copy(c[:], mac.Sum(b[:8]))
	return c
}

// IsValid reports whether Make has lately returned c for this address and Hello.
func (k *Cookies) IsValid(now clock.Instant, c [wire.CookieLen]byte, from channel.Address, id uint64) bool {
	at := clock.Instant(binary.LittleEndian.Uint64(c[:]))
	if at <= 0 || at > now || now.Sub(at) > CookieLifetime {
		return false
	}
	want := k.Make(at, from, id)
	return hmac.Equal(c[:], want[:])
}

// EndpointName returns the endpoint's name, which is as random as the key and tells nothing of it.
func (k *Cookies) EndpointName() uint64 {
	sum := sha256.Sum256(k[:])
	return binary.LittleEndian.Uint64(sum[:]) | 1
}
