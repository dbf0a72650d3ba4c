package native

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

const cookieLifetime = 10 * time.Second

// cookie returns what proves that from can receive: when it was made, and a MAC.
func (ch *Channel) cookie(at clock.Instant, from channel.Address, id uint64) (c [wire.CookieLen]byte) {
	b := binary.LittleEndian.AppendUint64(make([]byte, 0, 64), uint64(at))
	b, _ = from.AppendBinary(binary.LittleEndian.AppendUint64(b, id)) // It cannot fail.
	mac := hmac.New(sha256.New, ch.cookieKey[:])
	mac.Write(b)
	copy(c[:], mac.Sum(b[:8]))
	return c
}

func (ch *Channel) validCookie(c [wire.CookieLen]byte, from channel.Address, id uint64) bool {
	at := clock.Instant(binary.LittleEndian.Uint64(c[:]))
	if at <= 0 || at > ch.now || ch.now.Sub(at) > cookieLifetime {
		return false
	}
	want := ch.cookie(at, from, id)
	return hmac.Equal(c[:], want[:])
}
