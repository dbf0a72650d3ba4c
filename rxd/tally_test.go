package rxd_test

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func TestSimCountsOperationsAndErrors(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.delivers(b, 100_000)
	access, _ := b.exposedTo(a, 8)
	for _, op := range []rxd.Op{
		{Kind: rxd.OpSend, Buf: make([]byte, 2)},
		{Kind: rxd.OpSend, Buf: make([]byte, 2)},
		{Kind: rxd.OpWrite, Key: access.Key, Buf: make([]byte, 8)},
		{Kind: rxd.OpRead, Key: access.Key, Buf: make([]byte, 9)},
		{Kind: rxd.OpAtomic, Key: access.Key, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint8},
	} {
		op.Peer = access.Peer
		a.post(op)
	}
	b.post(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 2)}, rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 1)}, rxd.Op{Kind: rxd.OpRecv, ID: 1})
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek})
	n.Run(time.Second)
	b.Cancel(1)
	b.crash()
	a.send(b, nil)
	n.Run(2 * simTimeout)
	for e, want := range map[*simNode]rxd.Stats{
		a: {Operations: rxd.Operations{Sends: 4, Writes: 1, Reads: 1, Atomics: 1}, Errors: rxd.Errors{Access: 1, Unreachable: 1}},
		b: {Operations: rxd.Operations{Receives: 5}, Errors: rxd.Errors{Truncated: 1}},
	} {
		if got := e.Stats(); got.Operations != want.Operations || got.Errors != want.Errors {
			t.Errorf("got %+v and %+v, want %+v and %+v", got.Operations, got.Errors, want.Operations, want.Errors)
		}
	}
}

func TestSimOnlyADeathIsLoggedAtWarn(t *testing.T) {
	for _, wire := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		for name, end := range map[string]func(a, b *simNode){
			"lapse":      func(a, b *simNode) {},
			"close":      func(a, b *simNode) { b.Close() },
			"disconnect": func(a, b *simNode) { rxdtest.Must(t, a.Disconnect(a.handle(b))) },
			"death":      func(a, b *simNode) { b.crash(); a.send(b, nil) },
		} {
			var log strings.Builder
			n := newSimNet(t)
			a := n.open(rxd.Config{Wire: wire, Logger: slog.New(slog.NewTextHandler(&log, nil))})
			b := n.open(rxd.Config{Wire: wire})
			a.delivers(b, 1)
			end(a, b)
			n.Run(10 * simTimeout)
			if warned := strings.Contains(log.String(), "WARN"); warned != (name == "death") {
				t.Errorf("%v, %s: the log has %q", wire, name, log.String())
			}
		}
	}
}
