package native

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/udpx"
)

const start = clock.Instant(time.Hour)

// A responder is a Channel with all that surrounds it, as far as an opening goes.
type responder struct {
	*Channel
	channel.Host
	random io.Reader
	drawn  int // bytes of randomness; a Diffie-Hellman starts with a fresh key
	room   []byte
	sent   [][]byte
}

func (r *responder) Read(b []byte) (int, error) {
	r.drawn += len(b)
	return r.random.Read(b)
}

func (r *responder) Reserve(_ *udpx.Route, size int) []byte {
	r.room = make([]byte, size)
	return r.room
}

func (r *responder) Commit(t udpx.Train)                { r.sent = append(r.sent, r.room[:t.Len]) }
func (r *responder) MaxPayload(udpx.Route) int          { return wire.BaseMTU }
func (r *responder) Info() udpx.LinkInfo                { return udpx.LinkInfo{} }
func (r *responder) Admit(channel.Address) wire.Refusal { return wire.NotRefused }

func newResponder(secret []byte) *responder {
	r := &responder{random: rand.NewChaCha8([32]byte{})}
	cfg := channel.Config{Host: r, Link: r, Rand: r, Stats: new(channel.Stats), PeerTimeout: time.Second}
	r.Channel = New(cfg, Options{Secrets: [][]byte{secret}})
	r.drawn = 0
	return r
}

// An attempt is a sealed Hello.
type attempt struct {
	at     clock.Instant
	from   netip.AddrPort
	id     uint64
	secret []byte
	cookie [wire.CookieLen]byte
}

func (r *responder) try(t *testing.T, a attempt) (answer wire.Header, body []byte) {
	t.Helper()
	params, ephemeral := wire.Params{MaxMTU: wire.BaseMTU}, bytes.NewReader(bytes.Repeat([]byte{1}, 32))
	hello := wire.Hello{Cookie: a.cookie}
	hello.Message, _ = handshake.WriteHello(a.secret, handshake.Prologue(a.id, 0, 0), params.Append(nil), ephemeral)
	header := wire.Header{Type: wire.TypeHello, Sealed: true, Number: a.id}
	r.sent = nil
	r.Receive(a.at, &udpx.Packet{Route: udpx.Route{Peer: a.from}, Data: header.Append(nil, hello.Append(nil))})
	if len(r.sent) != 1 || answer.Parse(r.sent[0]) != nil || answer.Len > header.Len {
		t.Fatalf("a Hello of %d bytes drew %x", header.Len, r.sent)
	}
	return answer, r.sent[0][wire.HeaderLen:]
}

func TestNoDiffieHellmanBeforeAddressAndSecretAreProved(t *testing.T) {
	secret := bytes.Repeat([]byte{1}, wire.KeyLen)
	r := newResponder(secret)
	good := attempt{at: start, from: netip.MustParseAddrPort("192.0.2.1:1"), id: 7, secret: secret}
	_, cookie := r.try(t, good)
	good.cookie = [wire.CookieLen]byte(cookie)

	for name, c := range map[string]struct {
		spoil func(*attempt)
		want  wire.Type
	}{
		"no cookie":       {func(a *attempt) { clear(a.cookie[:]) }, wire.TypeRetry},
		"another MAC":     {func(a *attempt) { a.cookie[wire.CookieLen-1]++ }, wire.TypeRetry},
		"another time":    {func(a *attempt) { a.cookie[1]--; a.at += 1000 }, wire.TypeRetry},
		"a stale cookie":  {func(a *attempt) { a.at = a.at.Add(handshake.CookieLifetime + 1) }, wire.TypeRetry},
		"another address": {func(a *attempt) { a.from = netip.MustParseAddrPort("192.0.2.2:1") }, wire.TypeRetry},
		"another port":    {func(a *attempt) { a.from = netip.MustParseAddrPort("192.0.2.1:2") }, wire.TypeRetry},
		"another id":      {func(a *attempt) { a.id++ }, wire.TypeRetry},
		"another secret":  {func(a *attempt) { a.secret = make([]byte, wire.KeyLen) }, wire.TypeRefuse},
	} {
		bad := good
		c.spoil(&bad)
		if answer, _ := r.try(t, bad); answer.Type != c.want || r.drawn > 0 || r.sessions.byID.Len() > 0 {
			t.Fatalf("%s drew a %v, used %d random bytes and left %d sessions", name, answer.Type, r.drawn, r.sessions.byID.Len())
		}
	}

	answer, welcome := r.try(t, good)
	drawn := r.drawn
	if answer.Type != wire.TypeWelcome || drawn < 32 {
		t.Fatalf("a good Hello drew a %v and used %d random bytes", answer.Type, drawn)
	}
	if _, again := r.try(t, good); !bytes.Equal(again, welcome) || r.drawn != drawn {
		t.Error("a repeated Hello cost a second handshake")
	}
}
