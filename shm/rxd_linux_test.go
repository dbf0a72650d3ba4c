package shm_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/shm"
)

func TestSuite(t *testing.T) {
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Addr, cfg.Driver = "127.0.0.1:0", shm.Driver{Only: true}
		return rxdtest.Open(t, cfg), rxdtest.Open(t, cfg)
	})
}

func TestSuiteContexts(t *testing.T) {
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Addr, cfg.Driver = "127.0.0.1:0", shm.Driver{Only: true}
		return rxdtest.OpenContexts(t, cfg, 2)[1], rxdtest.OpenContexts(t, cfg, 3)[2]
	})
}

const regionKey, regionSize = 7, 4 << 20

// server returns each untagged message to its sender, who may then use its region.
var server = testnet.Register("server", func([]string) error {
	ep, err := rxd.Open(rxd.Config{Addr: echoRoute.Peer.String(), Driver: shm.Driver{}})
	if err != nil {
		return err
	}
	if _, err := ep.RegisterKey(make([]byte, regionSize), rxd.RemoteRead|rxd.RemoteWrite, regionKey); err != nil {
		return err
	}
	fmt.Println("ready")
	for ctx, buf := context.Background(), make([]byte, 16<<20); ; {
		n, from, err := ep.Recv(ctx, buf)
		if addr, ok := ep.AV().Lookup(from); ok {
			_, err = ep.AV().Insert(addr)
		}
		if err == nil {
			err = ep.Send(ctx, from, buf[:n])
		}
		if err != nil {
			return err
		}
	}
})

// A client is an endpoint that can reach the server by shared memory alone.
type client struct {
	*rxd.Endpoint
	t      *testing.T
	ctx    context.Context
	server av.Addr
}

func newClient(t *testing.T, h *testnet.Host, cfg rxd.Config) *client {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	c := &client{t: t, ctx: ctx}
	var err error
	cfg.Driver = shm.Driver{Only: true}
	if h.Do(func() { c.Endpoint, err = rxd.Open(cfg) }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	c.server, _ = c.AV().Insert(echoRoute.Peer)
	return c
}

func (c *client) do(op rxd.Op) {
	c.t.Helper()
	op.Peer = c.server
	if _, err := c.Do(c.ctx, op); err != nil {
		c.t.Fatalf("%v of %d bytes: %v", op.Kind, len(op.Buf), err)
	}
}

func (c *client) echo(size int) {
	c.t.Helper()
	out, in := linktest.Pattern(size, size), make([]byte, size)
	c.do(rxd.Op{Kind: rxd.OpSend, Buf: out})
	if c.do(rxd.Op{Kind: rxd.OpRecv, Buf: in}); !bytes.Equal(in, out) {
		c.t.Fatalf("a message of %d bytes came back changed", size)
	}
}

func TestOperationsBetweenProcesses(t *testing.T) {
	h := testnet.NewHost(t)
	h.Start(server.Command()).ReadLine()
	c := newClient(t, h, rxd.Config{})
	for _, size := range []int{0, 1, 64, 64900, 65000, 65507, 65536, 65537, 1 << 20, 16 << 20} {
		c.echo(size)
		time.Sleep(time.Millisecond) // both sides park
	}
	out, in := linktest.Pattern(1, regionSize), make([]byte, regionSize)
	c.do(rxd.Op{Kind: rxd.OpWrite, Key: regionKey, Buf: out})
	if c.do(rxd.Op{Kind: rxd.OpRead, Key: regionKey, Buf: in}); !bytes.Equal(in, out) {
		t.Error("the region does not hold what was written")
	}
	first := binary.LittleEndian.Uint64(out)
	c.do(rxd.Op{Kind: rxd.OpAtomic, Key: regionKey, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Operand: 2})
	if old, err := c.FetchAdd(c.ctx, c.server, regionKey, 0, 3); old != first+2 {
		t.Errorf("FetchAdd = %d, %v; want %d", old, err, first+2)
	}
	if old, err := c.CompareSwap(c.ctx, c.server, regionKey, 0, first+5, 0); old != first+5 {
		t.Errorf("CompareSwap = %d, %v; want %d", old, err, first+5)
	}
	stats, _ := c.PeerStats(c.server)
	if link := c.Stats().Link; link.TxErrors != 0 || len(stats.Paths) != 1 || stats.Paths[0].MaxPayload < 60000 {
		t.Errorf("%d sends were refused; paths: %+v", link.TxErrors, stats.Paths)
	}
}

func TestKilledPeerFailsOperations(t *testing.T) {
	h := testnet.NewHost(t)
	peer := h.Start(server.Command())
	peer.ReadLine()
	c := newClient(t, h, rxd.Config{PeerTimeout: time.Second})
	// The server never receives a tagged message, so a long one stays pending.
	pending := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: c.server, Buf: make([]byte, 1<<20)}

	for _, want := range []error{rxd.ErrUnreachable, rxd.ErrPeerRestarted} {
		if _, err := c.Post(pending); err != nil {
			t.Fatal(err)
		}
		c.echo(64)
		peer.Kill()
		if errors.Is(want, rxd.ErrPeerRestarted) {
			h.Start(server.Command()).ReadLine()
		}
		entries := make([]cq.Entry, 1)
		if _, err := c.TxCQ().Wait(c.ctx, entries); err != nil || !errors.Is(entries[0].Err, want) {
			t.Fatalf("got %v, %v; want %v", entries[0].Err, err, want)
		}
		if errors.Is(want, rxd.ErrUnreachable) {
			if n := mappings(t); n != 0 {
				t.Errorf("%d queues are still mapped", n)
			}
			peer = h.Start(server.Command())
			peer.ReadLine()
		}
	}
	c.echo(1 << 20)
}

func TestScalableEndpoint(t *testing.T) {
	const contexts, rounds = 3, 200
	h := testnet.NewHost(t)
	var ends []*rxd.Endpoint
	var err error
	if h.Do(func() {
		ends, err = rxd.OpenContexts(rxd.Config{Addr: echoRoute.Peer.String(), Driver: shm.Driver{Only: true}}, contexts)
	}); err != nil {
		t.Fatal(err)
	}
	c := newClient(t, h, rxd.Config{})
	var wg sync.WaitGroup
	for i, ep := range ends {
		defer ep.Close()
		wg.Go(func() {
			buf := make([]byte, 1)
			for range rounds {
				err := c.Send(c.ctx, c.server.WithContext(uint8(i)), []byte{byte(i)})
				if _, _, recvErr := ep.Recv(c.ctx, buf); err != nil || recvErr != nil || buf[0] != byte(i) {
					t.Errorf("context %d got %v: %v, %v", i, buf, err, recvErr)
					return
				}
			}
		})
	}
	wg.Wait()
	for i, ep := range ends {
		if n := ep.Stats().Link.RxPackets; n < rounds {
			t.Errorf("the link of context %d had %d packets for %d messages", i, n, rounds)
		}
	}
}
