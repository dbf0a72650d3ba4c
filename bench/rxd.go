package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

var background = context.Background()

// batch is how many entries are read at once: of 64 B messages, as many as the
// byte streams have in their 64 KiB buffers.
const batch = 1024

// An endpoint is our side of a job. Its one queue takes both directions.
type endpoint struct {
	*rxd.Endpoint
	job
	m       *meter
	peer    av.Addr // the server, at a client
	entries []cq.Entry
	sim     *sim.Network // if it is on one, for waiting to drive
}

// config is the default one, but for what the job is about.
func (j job) config() rxd.Config {
	cfg := rxd.Config{Addr: j.bindAddr(), Driver: j.driver(), Paths: j.Paths}
	if j.Sealed {
		cfg.Secret = bytes.Repeat([]byte{7}, 32)
	}
	if j.Certified {
		cfg.TLS = testca.Group()
	}
	if j.Libfabric {
		cfg.Wire = rxd.Libfabric
	}
	return cfg
}

func openEndpoint(j job, m *meter, cfg rxd.Config) (*endpoint, error) {
	ep, err := rxd.Open(cfg)
	if err != nil {
		return nil, err
	}
	e := &endpoint{Endpoint: ep, job: j, m: m, entries: make([]cq.Entry, batch)}
	if j.Peer.Addr.IsValid() {
		e.peer, err = ep.AV().Insert(j.Peer.Addr)
	}
	return e, err
}

func runRXD(j job, m *meter) error {
	if j.Pattern == stream && !j.Server {
		return sendStreams(j, m)
	}
	e, err := openEndpoint(j, m, j.config())
	if err != nil {
		return err
	}
	m.counters = func() metrics { return countersOf(e) }
	if j.Server {
		return e.serve()
	}
	m.ready(greeting{})
	switch j.Pattern {
	case ping:
		return e.ping()
	case pingInBulk:
		return e.pingInBulk()
	case calls:
		return e.call()
	case read, write, fetchAdd:
		return e.accessMemory()
	}
	return fmt.Errorf("no pattern %q", j.Pattern)
}

func (e *endpoint) serve() error {
	if e.Pattern == read || e.Pattern == write || e.Pattern == fetchAdd {
		return e.serveMemory()
	}
	if e.Crowd > 0 {
		e.watchPeers()
	}
	e.m.ready(greeting{Addr: e.LocalAddr()})
	switch {
	case e.Pattern == calls:
		return e.answerCalls()
	case e.Pattern == ping && !e.Poll:
		return e.echoBlocking()
	case e.Pattern == ping:
		return e.echoPolled()
	}
	return e.receiveStream()
}

// countersOf adds up the Stats of a process's endpoints.
func countersOf(endpoints ...*endpoint) metrics {
	sum := metrics{}
	share := func(d time.Duration) float64 { return d.Seconds() / float64(len(endpoints)) }
	for _, e := range endpoints {
		s := e.Stats()
		c := linkCounters(s.Link)
		c[packetsSent], c[resends], c[needlessOf] = float64(s.PacketsSent), float64(s.Retransmits), float64(s.NeedlessRetransmits)
		c["probes"], c["congestion_events"] = float64(s.Probes), float64(s.CongestionEvents)
		c[limitedBy+"window"], c[limitedBy+"credit"] = share(s.Limited.Window), share(s.Limited.Credit)
		c[limitedBy+"receiver"], c[limitedBy+"socket"] = share(s.Limited.Receiver), share(s.Limited.Socket)
		for reason, n := range s.Drops {
			c[droppedAs+reason] = float64(n)
		}
		for name, v := range c {
			sum[name] += v
		}
	}
	return sum
}

// completions returns the next entries, and fails if any of them has.
func (e *endpoint) completions() ([]cq.Entry, error) {
	for e.Poll {
		if n := e.RxCQ().Read(e.entries); n > 0 {
			return e.succeeded(n)
		}
		if e.sim != nil && !e.sim.Step() {
			return nil, errors.New("the simulation has come to rest")
		}
	}
	n, err := e.RxCQ().Wait(background, e.entries)
	if err != nil {
		return nil, err
	}
	return e.succeeded(n)
}

// succeeded returns the first n entries, or the first error among them.
func (e *endpoint) succeeded(n int) ([]cq.Entry, error) {
	for i := range n {
		if err := e.entries[i].Err; err != nil {
			return nil, err
		}
	}
	return e.entries[:n], nil
}

// post posts operations that the endpoint is known to have room for.
func (e *endpoint) post(ops ...rxd.Op) error {
	_, err := e.Post(ops...)
	return err
}

// receives returns n receives, each with its own buffer and its index for an ID.
func receives(n, size int) []rxd.Op {
	ops, mem := make([]rxd.Op, n), payload(n*size)
	for i := range ops {
		ops[i] = rxd.Op{Kind: rxd.OpRecv, Buf: mem[i*size:][:size], ID: uint64(i)}
	}
	return ops
}

// send injects a small message, as fi_pingpong does, and posts any other.
func (e *endpoint) send(to av.Addr, b []byte) error {
	if len(b) <= small {
		return e.Inject(to, b)
	}
	return e.post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: b})
}

// nextMessage skips the entries of sends. One message at most is on its way.
func (e *endpoint) nextMessage() (*cq.Entry, error) {
	for {
		entries, err := e.completions()
		if err != nil {
			return nil, err
		}
		for i := range entries {
			if c := &entries[i]; c.Flags&cq.Recv != 0 {
				return c, e.checkLen(c.Len)
			}
		}
	}
}

func (e *endpoint) checkLen(n int) error {
	if n != e.Size {
		return fmt.Errorf("a message of %d bytes, want %d", n, e.Size)
	}
	return nil
}

func (e *endpoint) ping() error {
	msg, recv := payload(e.Size), receives(1, e.Size)
	return e.m.timeTrips(func() error {
		if !e.Poll {
			if err := e.Send(background, e.peer, msg); err != nil {
				return err
			}
			_, _, err := e.Recv(background, recv[0].Buf)
			return err
		}
		// The receive is posted while the request is on its way.
		if err := e.send(e.peer, msg); err != nil {
			return err
		}
		if err := e.post(recv...); err != nil {
			return err
		}
		e.m.bytes.Add(int64(2 * e.Size))
		_, err := e.nextMessage()
		return err
	})
}

func (e *endpoint) echoBlocking() error {
	for buf := payload(e.Size); ; {
		n, from, err := e.Recv(background, buf)
		if err != nil {
			return err
		}
		if err := e.Send(background, from, buf[:n]); err != nil {
			return err
		}
		e.m.count(1, 0)
	}
}

func (e *endpoint) echoPolled() error {
	for reply, recv := payload(e.Size), receives(1, e.Size); ; e.m.count(1, 0) {
		if err := e.post(recv...); err != nil {
			return err
		}
		c, err := e.nextMessage()
		if err != nil {
			return err
		}
		if err := e.send(c.Peer, reply); err != nil {
			return err
		}
	}
}
