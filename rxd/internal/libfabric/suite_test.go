package libfabric_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// beyondTheWire is what rxd's suite asks for and this wire lacks: encryption,
// DeliveryComplete, a rendezvous that keeps a large send pending, and a compare
// as long as other atomics.
var beyondTheWire = []string{"sealed", "DeliveryComplete", "SmallOvertakesLarge", "Alloc", "CancelSend", "Atomics"}

func TestSuite(t *testing.T) {
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Addr, cfg.Wire = "127.0.0.1:0", rxd.Libfabric
		return rxdtest.Open(t, cfg), rxdtest.Open(t, cfg)
	}, beyondTheWire...)
}

// Over IPv6 a full packet is two fragments, and either may be lost.
func TestSuiteLossyIPv6(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{PerPacket: true})
	loss := p.Loss(0.02)
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		open := func(h *testnet.Host) (e *rxd.Endpoint) {
			cfg.Addr, cfg.Wire = netip.AddrPortFrom(h.IPv6, 0).String(), rxd.Libfabric
			h.Do(func() { e = rxdtest.Open(t, cfg) })
			return e
		}
		return open(p.A), open(p.B)
	}, beyondTheWire...)
	if loss.Hits() == 0 {
		t.Error("no packet was lost")
	}
}

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %v with %q", err, kind, text)
	}
}

func TestRefusedByName(t *testing.T) {
	w := newWorld(t, 1, extended)
	_, err := rxd.Open(rxd.Config{Driver: w.NewHost(), Wire: rxd.Libfabric, Secret: make([]byte, rxd.SecretLen)})
	wantError(t, err, nil, "Config.Secret")
	_, err = rxd.OpenContexts(rxd.Config{Driver: w.NewHost(), Wire: rxd.Libfabric}, 2)
	wantError(t, err, nil, "Libfabric wire")

	a, b := w.pair(rxd.Config{})
	atomic := func(kind rxd.Kind, fn rxd.AtomicOp, datatype rxd.Datatype, n int) rxd.Op {
		op := rxd.Op{Kind: kind, AtomicOp: fn, Datatype: datatype, Key: key, Buf: make([]byte, n), Result: make([]byte, n)}
		if kind == rxd.OpCompare {
			op.CompareBuf = make([]byte, n)
		}
		return op
	}
	spans := func(n int) rxd.Op {
		op := rxd.Op{Kind: rxd.OpWrite, Buf: make([]byte, n)}
		for i := range n {
			op.Spans = append(op.Spans, rxd.Span{Key: key, Offset: uint64(2 * i), Len: 1})
		}
		return op
	}
	for want, op := range map[string]rxd.Op{
		"DeliveryComplete": {Kind: rxd.OpSend, Flags: rxd.DeliveryComplete},
		"Context":          {Kind: rxd.OpSend, Peer: a.peer.WithContext(1)},
		"Complex128":       atomic(rxd.OpFetch, rxd.AtomicSum, rxd.Complex128, 16),
		"1256":             atomic(rxd.OpFetch, rxd.AtomicSum, rxd.Uint8, fiwire.MaxAtomic+1),
		"628":              atomic(rxd.OpCompare, rxd.AtomicSwapEq, rxd.Uint8, fiwire.MaxAtomic/2+1),
		"Spans":            spans(fiwire.MaxTargets + 1),
	} {
		_, err := a.Post(a.aim(op))
		wantError(t, err, nil, want)
	}
	w.Run(time.Second)
	if w.Stats.Sent > 0 {
		t.Errorf("refused operations sent %d packets", w.Stats.Sent)
	}

	// What is just within each limit works.
	a.want(a.post(atomic(rxd.OpFetch, rxd.AtomicSum, rxd.Uint8, fiwire.MaxAtomic)), nil)
	a.want(a.post(spans(fiwire.MaxTargets)), nil)
	swap := atomic(rxd.OpCompare, rxd.AtomicSwapEq, rxd.Uint8, fiwire.MaxAtomic/2)
	swap.Buf = rxdtest.Pattern(1, len(swap.Buf))
	a.want(a.post(swap), nil)
	rxdtest.Same(t, b.mem[:len(swap.Buf)], swap.Buf)
}

func TestWiresDiffer(t *testing.T) {
	for _, opener := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		t.Run(opener.String()+" opens", func(t *testing.T) {
			w := newWorld(t, 1, extended)
			a, b := w.open(w.NewHost(), rxd.Config{Wire: opener}), w.open(w.NewHost(), rxd.Config{Wire: rxd.Libfabric - opener})
			a.meet(b.LocalAddr())
			err := a.want(a.post(rxd.Op{Kind: rxd.OpSend}), rxd.ErrUnreachable).Err
			wantError(t, err, rxd.ErrNotSent, "the other wire format")
			if s := b.Stats(); w.Elapsed() > time.Millisecond || s.Drops["other_wire"] == 0 || s.Peers > 0 {
				t.Errorf("after %v, the other side has %+v", w.Elapsed(), s)
			}
		})
	}
}
