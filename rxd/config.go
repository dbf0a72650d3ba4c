package rxd

import (
	"bytes"
	"cmp"
	"crypto/fips140"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native"
	"github.com/udpfab/udpfab/udpx"
)

// A Wire is a wire protocol. An endpoint speaks one.
type Wire uint8

const (
	// Native is this package's own protocol.
	Native Wire = iota
	// Libfabric is that of libfabric's "udp;ofi_rxd" provider. It weakens some
	// guarantees and is for trusted networks; see docs/libfabric-wire.md.
	Libfabric
)

// String returns "native" or "libfabric".
func (w Wire) String() string { return enumName([]string{"native", "libfabric"}, "Wire", w) }

// SecretLen is the size of a secret.
const SecretLen = wire.KeyLen

// Config describes an endpoint. The zero value works.
type Config struct {
	Addr       string      // "host:port"; empty: any address, any port
	AV         *av.Vector  // nil: made for you
	TxCQ, RxCQ *cq.Queue   // nil: made for you; both nil: one queue for both
	Driver     udpx.Driver // nil: sockets
	Wire       Wire

	// Secret, if not nil, is SecretLen random bytes. Only its holders can then
	// open a session, and every packet is encrypted and authenticated. Open
	// copies the secrets.
	Secret []byte
	// OtherSecrets are accepted too, and tried in turn on a peer that refuses
	// Secret. They let a secret be changed without downtime.
	OtherSecrets [][]byte
	// TLS, if not nil, has both sides of each session prove a certificate by TLS
	// 1.3, and encrypts as Secret does. It serves both for dialling and for being
	// dialled, and its callbacks run on goroutines of their own. Open copies it.
	// docs/security.md says which name a peer must have; see also Endpoint.PeerTLS.
	TLS *tls.Config
	// KeyLog, if set, gets each session's keys so that a capture can be
	// decoded. That gives up all secrecy. Write must not block.
	KeyLog io.Writer

	// Accept decides whether a peer that has proved its address may open a
	// session. Nil accepts all. It runs inside the poll: it must be quick,
	// and must not call the endpoint or its regions.
	Accept func(netip.AddrPort) bool
	// OnPeer is told when a session opens or ends. The calls come in order, on
	// a goroutine of their own, and may use the endpoint.
	OnPeer func(PeerEvent)
	// PeerTimeout is how long a peer may leave us unanswered before its
	// operations fail. The default is 10 s. An idle session lapses after six
	// times as long.
	PeerTimeout time.Duration
	// KeepAlive, if not zero, pings a peer that has been silent for this long,
	// or sooner if either side's PeerTimeout needs it. Sessions then never
	// lapse, keep their place in a NAT or firewall, and end if the peer dies.
	// One side is enough. The least is 1 ms.
	KeepAlive time.Duration
	// FailFast ends an opening 100 ms after an ICMP error, such as that the port is
	// closed. Otherwise it waits for PeerTimeout, since the peer may start late.
	FailFast bool
	// Paths is how many flows, from different source ports, carry each session. A
	// network with several equal routes then spreads them. It is enough that one side
	// sets it, and the most is 8. A link with rails uses those instead.
	//
	// By default a session has one flow. While the network limits the connections of
	// package stream or the calls of package rpc, it has one for each that is busy.
	Paths  int
	Logger *slog.Logger // nil: silent

	// TxDepth bounds the operations pending to any one peer, together with the
	// endpoint's unread entries for that direction. A stuck peer thus takes no
	// room from the others. RxDepth bounds the receives that are posted or
	// whose entry is unread. Both default to 4096. Do needs no room in either.
	TxDepth, RxDepth int
	// MaxPeers bounds the sessions. The default is 131072. A session that has
	// ended counts until its messages have been received.
	MaxPeers int
	// MaxUnexpected bounds the bytes of messages that wait for a receive, beyond
	// the 128 KiB reserved for each peer. The default is 64 MiB.
	MaxUnexpected int
	// MaxMessage bounds what the endpoint allocates for one message, as an
	// Alloc receive does. The default is 256 MiB. A message that goes into
	// your own buffer may have any size.
	MaxMessage int
	// EagerLimit is the largest message whose send can complete before its
	// receive is posted. The default, and the most, is 64 KiB. With a lower
	// limit, the bytes of a larger message also never leave before then.
	EagerLimit int

	// Spin is how long a waiter polls an idle link before it sleeps. By default
	// it spins for up to 200 µs, only while that has lately paid, and gives way
	// to other processes. A negative value never spins.
	Spin time.Duration
	// ManualProgress makes the endpoint work only while a call polls or waits
	// on it. Peers see an endpoint that is left alone as silent.
	ManualProgress bool
}

// A PeerEvent says that a session has opened or ended.
type PeerEvent struct {
	Peer av.Addr
	Addr netip.AddrPort
	Err  error // nil if it has opened; otherwise why it ended
}

const defaultDepth = 4096

// complete checks c and fills in the defaults. It moves the secrets to the options that it returns.
func (c *Config) complete() (opts native.Options, err error) {
	for _, f := range []struct {
		name     string
		value    *int
		fallback int
	}{
		{"TxDepth", &c.TxDepth, defaultDepth},
		{"RxDepth", &c.RxDepth, defaultDepth},
		{"MaxPeers", &c.MaxPeers, 128 << 10},
		{"MaxUnexpected", &c.MaxUnexpected, 64 << 20},
		{"MaxMessage", &c.MaxMessage, 256 << 20},
		{"EagerLimit", &c.EagerLimit, wire.MaxEager},
	} {
		if *f.value < 0 {
			return opts, fmt.Errorf("the field Config.%s is negative (%d)", f.name, *f.value)
		}
		*f.value = cmp.Or(*f.value, f.fallback)
	}
	c.PeerTimeout = min(cmp.Or(c.PeerTimeout, 10*time.Second), maxPeerTimeout)
	switch {
	case c.EagerLimit > wire.MaxEager:
		return opts, fmt.Errorf("Config.EagerLimit is %d, and at most %d is possible", c.EagerLimit, wire.MaxEager)
	case c.PeerTimeout < time.Millisecond:
		return opts, fmt.Errorf("Config.PeerTimeout is %v, and must be at least 1ms", c.PeerTimeout)
	case c.KeepAlive != 0 && c.KeepAlive < time.Millisecond:
		return opts, fmt.Errorf("Config.KeepAlive is %v, and must be zero or at least 1ms", c.KeepAlive)
	case c.Paths < 0 || c.Paths > wire.MaxPaths:
		return opts, fmt.Errorf("Config.Paths is %d, and must be from 0 to %d", c.Paths, wire.MaxPaths)
	case c.Paths > 1 && c.Wire == Libfabric:
		return opts, errors.New("Config.Paths is set, and the Libfabric wire has only one path")
	case c.Wire > Libfabric:
		return opts, fmt.Errorf("Config.Wire is %v, neither Native nor Libfabric", c.Wire)
	case c.Secret != nil && c.Wire != Native:
		return opts, errors.New("Config.Secret is set, and the Libfabric wire cannot be encrypted")
	case c.TLS != nil && c.Wire != Native:
		return opts, errors.New("Config.TLS is set, and the Libfabric wire cannot be encrypted")
	case c.TLS != nil && c.Secret != nil:
		return opts, errors.New("Config has both Secret and TLS, and can have only one")
	case c.Secret != nil && fips140.Enforced():
		return opts, errors.New("Config.Secret is set, and GODEBUG=fips140=only forbids its handshake and the way in which packets are encrypted")
	case c.Secret == nil && len(c.OtherSecrets) > 0:
		return opts, errors.New("Config.OtherSecrets is set without Config.Secret")
	}
	opts = native.Options{KeyLog: c.KeyLog, Paths: c.Paths}
	if c.Secret != nil {
		if opts.Secrets, err = copySecrets(c.Secret, c.OtherSecrets); err != nil {
			return opts, fmt.Errorf("Config.%w", err)
		}
	}
	if c.TLS != nil {
		if opts.TLS, err = tlsauth.NewPolicy(c.TLS); err != nil {
			return opts, fmt.Errorf("Config.TLS: %w", err)
		}
	}
	c.Secret, c.OtherSecrets = nil, nil
	c.AV = cmp.Or(c.AV, av.New())
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	return opts, nil
}

// maxPeerTimeout is as good as for ever, and keeps deadlines from overflowing.
const maxPeerTimeout = 5 * 365 * 24 * time.Hour

// copySecrets checks secrets and returns them as one private list.
func copySecrets(secret []byte, others [][]byte) ([][]byte, error) {
	all := append([][]byte{secret}, others...)
	for i, s := range all {
		name := "Secret"
		if i > 0 {
			name = fmt.Sprintf("OtherSecrets[%d]", i-1)
		}
		switch {
		case len(s) != SecretLen:
			return nil, fmt.Errorf("%s has %d bytes, and must have %d", name, len(s), SecretLen)
		case [SecretLen]byte(s) == [SecretLen]byte{}:
			return nil, fmt.Errorf("%s is all zeros, which anyone can guess: fill it from crypto/rand", name)
		}
		all[i] = bytes.Clone(s)
	}
	return all, nil
}
