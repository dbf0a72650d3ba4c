package interop

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func TestSessionOutlivesABadKey(t *testing.T) {
	for name, s := range map[string]setup{"clean": {}, "lossy": {loss: 0.02}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, s)
			for i, bad := range []rxd.Op{
				{Kind: rxd.OpWrite, Buf: make([]byte, 8), Key: key + 1},
				{Kind: rxd.OpWrite, Buf: make([]byte, 5000), Key: key + 1},
				{Kind: rxd.OpWrite, Buf: make([]byte, 1<<20), Key: key, Offset: room - 1},
				{Kind: rxd.OpRead, Buf: make([]byte, 5000), Key: key + 1},
				{Kind: rxd.OpAtomic, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Key: key + 1},
				{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Key: key, Offset: room},
			} {
				// Matching a long message that arrived while libfabric's window
				// was still 0 would crash it.
				b := pattern(200_000, i)
				entries := r.post(rxd.Op{Kind: rxd.OpWrite, Buf: b, Key: key}, bad, bad, rxd.Op{Kind: rxd.OpSend, Buf: b})
				wants := []error{nil, rxd.ErrAccess, rxd.ErrAccess, nil}
				if bad.Kind != rxd.OpRead {
					wants = []error{nil, rxd.ErrAccess, rxd.ErrNotSent, rxd.ErrNotSent, nil}
					b = pattern(len(b), i+100)
					entries = append(entries, r.post(rxd.Op{Kind: rxd.OpSend, Buf: b})...)
				}
				for j, want := range wants {
					if !errors.Is(entries[j].Err, want) {
						t.Fatalf("case %d, operation %d: got %v, want %v", i, j, entries[j].Err, want)
					}
				}
				r.equal("message", r.c.do("recv", len(b), 0), len(b), hash(b), 0, 0)
				r.equal("memory", r.c.do("hash", 0, len(b)), hash(pattern(len(b), i)))
			}
		})
	}
}

func TestWriteFromCWaitsForItsKey(t *testing.T) {
	r := newRig(t, setup{})
	r.exchange()
	sent := r.ep.Stats().PacketsSent
	r.c.ask("write", 99, 0, 5000, 3, 0, 1)
	for r.ep.Stats().PacketsSent < sent+3 && r.ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	if line, err := r.c.ReadLineWithin(time.Millisecond); strings.Contains(line, "\n") || err == nil {
		t.Fatalf("the write completed without a region: %q", line)
	}
	region, err := r.ep.RegisterKey(make([]byte, 5000), rxd.RemoteWrite, 99)
	r.must(err)
	r.c.answer()
	region.Do(func(mem []byte) { r.equal("memory", hash(mem), hash(pattern(5000, 3))) })
}

func TestWildcardEndpoint(t *testing.T) {
	for _, ipv6 := range []bool{false, true} {
		r := newRig(t, setup{ipv6: ipv6})
		r.open(fmt.Sprint(":", goPort), 0)
		// The name is looked up by whoever sends the first RTS, in its namespace.
		var err error
		r.net.A.Do(func() { _, err = r.ep.Post(rxd.Op{Kind: rxd.OpSend, Peer: r.peer}) })
		r.must(errors.Join(err, r.entry().Err))
		r.equal("message", r.c.do("recv", 1, 0), 0, hash(nil), 0, 0)
		r.exchange()
	}
}

func TestSessionResumesAfterPause(t *testing.T) {
	const timeout = time.Second
	r := newRig(t, setup{peerTimeout: timeout})
	r.exchange()
	r.c.Pause()
	for err := error(nil); err == nil; { // the signal takes a moment
		if _, err = r.try(rxd.Op{Kind: rxd.OpWrite, Buf: []byte{1}, Key: key}); err != nil && !errors.Is(err, rxd.ErrUnreachable) {
			t.Fatal(err)
		}
	}
	r.c.Resume()
	r.c.do("send", 5000, 1, 0, 0)
	r.receive(5000, 1, 0, 0)
	r.exchange()
}

func TestOurRestartIsNotSilentLoss(t *testing.T) {
	r := newRig(t, setup{})
	r.exchange()
	r.open(r.goAddr.String(), 0)
	// libfabric would acknowledge this as a duplicate of the first message.
	_, err := r.try(rxd.Op{Kind: rxd.OpSend, Buf: []byte("lost")})
	if !errors.Is(err, rxd.ErrPeerRestarted) || !errors.Is(err, rxd.ErrNotSent) || !strings.Contains(err.Error(), "another port") {
		t.Fatalf("got %v", err)
	}
}

func TestTheirRestart(t *testing.T) {
	restart := func(t *testing.T) *rig {
		r := newRig(t, setup{})
		r.exchange()
		r.c.Kill()
		r.c = startPeer(t, r.net.B, r.cAddr, r.goAddr)
		return r
	}
	t.Run("it sends first", func(t *testing.T) {
		r := restart(t)
		r.c.do("send", 10, 1, 0, 0)
		r.receive(10, 1, 0, 0)
		r.exchange()
	})
	t.Run("we send first", func(t *testing.T) {
		r := restart(t)
		time.Sleep(time.Second) // the silence after which a peer is greeted anew
		r.exchange()
	})
}

// libfabric cannot be told that the wires differ. It must survive the meeting,
// and our side must count it.
func TestNativeEndpointDoesNoHarm(t *testing.T) {
	r := newRig(t, setup{})
	r.ep.Close()
	var native *rxd.Endpoint
	r.net.A.Do(func() {
		native = rxdtest.Open(t, rxd.Config{Addr: r.goAddr.String(), PeerTimeout: 200 * time.Millisecond})
	})
	to, err := native.AV().Insert(r.cAddr)
	r.must(err)
	if err := native.Send(r.ctx, to, nil); !errors.Is(err, rxd.ErrUnreachable) {
		t.Fatalf("a native send to libfabric: %v", err)
	}
	r.c.ask("send", 10, 1, 0, 0)
	rxdtest.Eventually(t, "libfabric has been refused twice", func() bool { return native.Stats().Drops["other_wire"] >= 2 })

	native.Close()
	r.open(r.goAddr.String(), 0)
	r.receive(10, 1, 0, 0)
	r.c.answer()
}
