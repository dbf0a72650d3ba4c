package main

import (
	"slices"
	"sync/atomic"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// pingTag marks the pings among bulk messages.
const pingTag = 1

// receiveStream keeps receives posted for every sender's window, and answers any
// pings that come among them.
func (e *endpoint) receiveStream(forPings ...rxd.Op) {
	recvs := receives(e.window*e.flows, e.size)
	flags, tag := e.flags, e.tag
	for i := range recvs {
		recvs[i].Flags, recvs[i].Tag = flags, tag
	}
	e.post(append(recvs, forPings...)...)
	for again := make([]rxd.Op, len(e.entries)); ; {
		entries, messages := e.completions(), 0
		for i := range entries {
			switch c := &entries[i]; {
			case c.Flags&cq.Recv == 0:
			case c.Tag == pingTag:
				e.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.Inject, Tag: pingTag, Peer: c.Peer, Buf: c.Buf}, forPings[0])
			default:
				checkLen(c.Len, e.size)
				again[messages].Kind, again[messages].Flags, again[messages].Tag, again[messages].Buf = rxd.OpRecv, flags, tag, c.Buf
				messages++
			}
		}
		e.post(again[:messages]...)
		e.count(messages, messages*e.size)
		if e.watched && messages > 0 {
			e.progress()
		}
	}
}

// sendMessages keeps a window of messages in flight from each of the client's
// endpoints. They share a queue, so one goroutine drives them all.
func sendMessages(p *process) {
	if p.Server {
		go p.open().receiveStream()
		return
	}
	if p.flows > 1 {
		p.config.TxCQ = cq.New(p.flows * p.window)
		p.config.RxCQ = p.config.TxCQ
	}
	type sender struct {
		*endpoint
		sends []rxd.Op // a window's worth, all alike
		done  int      // since the last post
		flow  *atomic.Int64
	}
	senders, msg := make([]sender, p.flows), payload(p.size)
	for i := range senders {
		e := p.open()
		op := rxd.Op{Kind: rxd.OpSend, Flags: p.flags, Tag: p.tag, Peer: e.peer, Buf: msg, ID: uint64(i)}
		senders[i] = sender{e, slices.Repeat([]rxd.Op{op}, p.window), p.window, p.newFlow()}
	}
	repeat(func() {
		for i := range senders {
			if s := &senders[i]; s.done > 0 {
				s.post(s.sends[:s.done]...)
				s.flow.Add(int64(s.done * p.size))
				s.done = 0
			}
		}
		entries := senders[0].completions()
		for i := range entries {
			senders[entries[i].ID].done++
		}
		p.count(len(entries), len(entries)*p.size)
	})
}

// pingInBulk times round trips while it keeps a window of large messages going.
func pingInBulk(p *process) {
	e := p.open()
	recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: pingTag, Buf: payload(small)}
	if p.Server {
		go e.receiveStream(recv)
		return
	}
	bulk := rxd.Op{Kind: rxd.OpSend, Peer: e.peer, Buf: payload(p.size)}
	for range p.window {
		e.post(bulk)
	}
	trip := []rxd.Op{recv, {Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: pingTag, Buf: payload(small), Peer: e.peer}}
	p.timeTrips(func() {
		e.post(trip...)
		for answered := false; !answered; {
			entries := e.completions()
			for i := range entries {
				if flags := entries[i].Flags; flags&cq.Tagged == 0 {
					e.post(bulk)
				} else if flags&cq.Recv != 0 {
					answered = true
				}
			}
		}
	})
}
