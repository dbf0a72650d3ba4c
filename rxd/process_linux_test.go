package rxd_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

const tallyPort, tallyKey = 9000, 7

// tallyServer has one word for peers to count in, and returns each untagged
// message to its sender. Its arguments are the client's address, and perhaps the
// name of a mode.
var tallyServer = testnet.Register("tally", func(args []string) error {
	cfg := rxd.Config{Addr: fmt.Sprint(":", tallyPort)}
	for _, mode := range rxdtest.Modes {
		if len(args) > 1 && args[1] == mode.Name {
			cfg.Secret, cfg.TLS = mode.Secret, mode.TLS
		}
	}
	e, err := rxd.Open(cfg)
	if err != nil {
		return err
	}
	if _, err := e.AV().Resolve(context.Background(), args[0]); err != nil {
		return err
	}
	if _, err := e.RegisterKey(make([]byte, 8), rxd.RemoteRead|rxd.RemoteWrite, tallyKey); err != nil {
		return err
	}
	fmt.Println("ready")
	for {
		m, err := e.Do(context.Background(), rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
		if err != nil {
			return err
		}
		_ = e.Send(context.Background(), m.Peer, m.Buf) // the client may have gone
	}
})

// A tallyClient is an endpoint in one host with a tallyServer in the other.
type tallyClient struct {
	*rxdtest.Side
	t      *testing.T
	net    *testnet.Pair
	addr   netip.AddrPort
	server *testnet.Process
}

func newTallyClient(t *testing.T, cfg rxd.Config) *tallyClient {
	n := testnet.NewPair(t, testnet.Config{})
	e := openInHost(t, n.A, cfg)
	c := &tallyClient{Side: rxdtest.Join(t, e, e).A, t: t, net: n, addr: netip.AddrPortFrom(n.B.IPv4, tallyPort)}
	var err error
	c.Peer, err = e.AV().Insert(c.addr)
	rxdtest.Must(t, err)
	return c
}

func (c *tallyClient) startServer(args ...string) {
	c.server = c.net.B.Start(tallyServer.Command(append([]string{c.LocalAddr().String()}, args...)...))
	c.server.ReadLine()
}

// stopServer returns once the server answers no more: a signal takes a moment.
func (c *tallyClient) stopServer() {
	c.server.Pause()
	rxdtest.Eventually(c.t, "the server has stopped", func() bool {
		ctx, cancel := context.WithTimeout(c.Ctx, 50*time.Millisecond)
		defer cancel()
		_, err := c.FetchAdd(ctx, c.Peer, tallyKey, 0, 0)
		return err != nil
	})
}

func (c *tallyClient) wantTally(want uint64) {
	c.t.Helper()
	if got, err := c.FetchAdd(c.Ctx, c.Peer, tallyKey, 0, 0); got != want || err != nil {
		c.t.Fatalf("the server counted %d (error %v), want %d", got, err, want)
	}
}

var addOne = rxd.Op{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Key: tallyKey, Operand: 1, ID: 1}

func TestPeerKilledAndRestartedMidStream(t *testing.T) {
	for _, mode := range rxdtest.Modes {
		t.Run(mode.Name, func(t *testing.T) {
			c := newTallyClient(t, mode.Config)
			c.startServer(mode.Name)
			c.Start(
				rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, ID: 2, Buf: make([]byte, 1<<20)},
				rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, ID: 2, Peer: c.Peer},
			)
			const stream = 2000
			for i := range stream {
				c.Start(addOne)
				if i == stream/2 {
					c.Want(1, nil)
					c.server.Kill()
				}
			}
			c.startServer(mode.Name)

			failed := 0
			for i := range uint64(stream - 1) {
				if e := c.Next(1); e.Err != nil {
					failed++
					wantErrorSaying(t, e.Err, rxd.ErrPeerRestarted, c.addr.String(), "last heard")
				} else if e.Data != i+1 {
					t.Fatalf("add %d found %d", i+1, e.Data)
				}
			}
			if failed < stream/2-1 {
				t.Errorf("only %d adds failed", failed)
			}
			c.Want(2, rxd.ErrPeerRestarted)
			c.Want(2, rxd.ErrPeerRestarted)
			c.wantTally(0) // nothing was replayed
			c.WantNoEntry()
		})
	}
}

func TestPeerStartsLate(t *testing.T) {
	c := newTallyClient(t, rxd.Config{})
	c.Start(addOne)
	time.Sleep(300 * time.Millisecond) // its host answers with ICMP meanwhile
	c.startServer()
	c.Want(1, nil)
	c.wantTally(1)
}

func TestNobodyThere(t *testing.T) {
	c := newTallyClient(t, rxd.Config{PeerTimeout: 100 * time.Millisecond})
	err := c.Fail(addOne, rxd.ErrNotSent).Err
	wantErrorSaying(t, err, rxd.ErrUnreachable, c.addr.String(), "never heard")
}

func TestShortStopGoesUnnoticed(t *testing.T) {
	c := newTallyClient(t, rxd.Config{})
	c.startServer()
	c.wantTally(0)
	c.stopServer()
	data := rxdtest.Pattern(1, 1<<20)
	c.Start(addOne, rxd.Op{Kind: rxd.OpSend, ID: 2, Buf: data}, addOne)
	time.Sleep(300 * time.Millisecond)
	c.WantNoEntry()
	c.server.Resume()
	rxdtest.Same(t, c.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, data)
	for _, id := range []uint64{1, 2, 1} {
		c.Want(id, nil)
	}
	c.wantTally(2) // although the socket was full of probes
}

func TestLongStopFailsOnlyThatPeer(t *testing.T) {
	c := newTallyClient(t, rxd.Config{PeerTimeout: time.Second, TxDepth: 4})
	other := openInHost(t, c.net.B, rxd.Config{})
	toOther := rxdtest.Handle(t, c.Endpoint, other)
	c.startServer()
	c.wantTally(0)
	c.stopServer()
	c.Start(addOne, addOne, addOne, addOne)
	c.Start(rxd.Op{Kind: rxd.OpRecv, ID: 1, Peer: c.Peer}, rxd.Op{Kind: rxd.OpRecv, ID: 2, Peer: av.Any})

	// The stopped peer has used up its depth, and the other still has its own.
	var sent cq.Counter
	c.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Silent, Counter: &sent, Peer: toOther})
	rxdtest.Must(t, sent.Wait(c.Ctx, 1))
	for range 5 {
		wantErrorSaying(t, c.Next(1).Err, rxd.ErrUnreachable, c.addr.String(), "last heard")
	}
	c.WantNoEntry()

	// The server wakes to the adds in its socket. Each applies once or not at all.
	c.server.Resume()
	c.Run(rxd.Op{Kind: rxd.OpSend})
	c.Want(2, nil)
	word := c.Run(rxd.Op{Kind: rxd.OpRead, Key: tallyKey, Buf: make([]byte, 8)}).Buf
	if n := binary.LittleEndian.Uint64(word); n > 4 {
		t.Errorf("4 adds counted %d", n)
	}
}

// A server that restarts while the session is idle costs the client at most
// the one operation that finds it out.
func TestIdlePeerRestarts(t *testing.T) {
	c := newTallyClient(t, rxd.Config{})
	c.startServer()
	c.Run(addOne)
	c.server.Kill()
	c.startServer()
	c.Start(addOne)
	if err := c.Next(1).Err; errors.Is(err, rxd.ErrPeerRestarted) {
		c.Run(addOne)
	} else {
		rxdtest.Must(t, err)
	}
	c.wantTally(1)
}
