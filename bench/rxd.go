package main

import (
	"errors"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// batch is how many entries are read at once: of 64 B messages, as many as the
// byte streams have in their 64 KiB buffers.
const batch = 1024

// An endpoint is our side of a job. Its one queue takes both directions.
type endpoint struct {
	*rxd.Endpoint
	*process
	peer    av.Addr // the server, at a client
	entries []cq.Entry
	sim     *sim.Network // if it is on one, for waiting to drive
}

// open returns an endpoint that the process watches.
func (p *process) open() *endpoint {
	e := p.openUnwatched(p.config)
	p.watch(e.Endpoint)
	return e
}

func (p *process) openUnwatched(cfg rxd.Config) *endpoint {
	ep := must(rxd.Open(cfg))
	return &endpoint{Endpoint: ep, process: p, peer: p.serverAt(ep), entries: make([]cq.Entry, batch)}
}

// serverAt returns an endpoint's handle for the server, if the process has one.
func (p *process) serverAt(ep *rxd.Endpoint) av.Addr {
	if !p.Peer.Addr.IsValid() {
		return av.Any
	}
	return must(ep.AV().Insert(p.Peer.Addr))
}

// completions waits for the next entries.
func (e *endpoint) completions() []cq.Entry {
	for e.poll {
		if n := e.RxCQ().Read(e.entries); n > 0 {
			return e.succeeded(n)
		}
		if e.sim != nil && !e.sim.Step() {
			fail(errors.New("the simulation has come to rest"))
		}
	}
	return e.succeeded(must(e.RxCQ().Wait(background, e.entries)))
}

// succeeded returns the first n entries, none of which may have failed.
func (e *endpoint) succeeded(n int) []cq.Entry {
	for i := range n {
		check(e.entries[i].Err)
	}
	return e.entries[:n]
}

// post posts operations that the endpoint is known to have room for.
func (e *endpoint) post(ops ...rxd.Op) { must(e.Post(ops...)) }

// receives returns n receives, each with its own buffer and its index for an ID.
func receives(n, size int) []rxd.Op {
	ops, mem := make([]rxd.Op, n), payload(n*size)
	for i := range ops {
		ops[i] = rxd.Op{Kind: rxd.OpRecv, Buf: mem[i*size:][:size], ID: uint64(i)}
	}
	return ops
}

// send injects a small message, as fi_pingpong does, and posts any other.
func (e *endpoint) send(to av.Addr, b []byte) {
	if len(b) <= small {
		check(e.Inject(to, b))
	} else {
		e.post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: b})
	}
}

// nextMessage skips the entries of sends. One message at most is on its way.
func (e *endpoint) nextMessage() *cq.Entry {
	for {
		entries := e.completions()
		for i := range entries {
			if c := &entries[i]; c.Flags&cq.Recv != 0 {
				checkLen(c.Len, e.size)
				return c
			}
		}
	}
}

func pingPolled(p *process) {
	e := p.open()
	msg, recv := payload(p.size), receives(1, p.size)
	if p.Server {
		e.watchCrowd()
		repeat(func() {
			e.post(recv...)
			e.send(e.nextMessage().Peer, msg)
			p.count(1, 0)
		})
		return
	}
	p.timeTrips(func() {
		// The receive is posted while the request is on its way.
		e.send(e.peer, msg)
		e.post(recv...)
		p.bytes.Add(int64(2 * p.size))
		e.nextMessage()
	})
}

func pingBlocking(p *process) {
	e := p.open()
	msg, buf := payload(p.size), payload(p.size)
	if !p.Server {
		p.timeTrips(func() { e.exchange(msg, buf) })
		return
	}
	repeat(func() {
		n, from, err := e.Recv(background, buf)
		check(err)
		check(e.Send(background, from, buf[:n]))
		p.count(1, 0)
	})
}

func (e *endpoint) exchange(request, reply []byte) {
	check(e.Send(background, e.peer, request))
	_, _, err := e.Recv(background, reply)
	check(err)
}
