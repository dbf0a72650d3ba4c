package main

import (
	"sync/atomic"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// pingTag marks the pings among bulk messages.
const pingTag = 1

// streamLabel returns the flags and the tag of a stream's messages.
func (j job) streamLabel() (rxd.Flags, uint64) {
	if j.Tagged {
		return rxd.Tagged, pingTag + 1
	}
	return 0, 0
}

// receiveStream keeps receives posted for every sender's window, and answers the
// pings that come among them.
func (e *endpoint) receiveStream() error {
	recvs := receives(e.Window*max(e.Flows, 1), e.Size)
	flags, tag := e.streamLabel()
	for i := range recvs {
		recvs[i].Flags, recvs[i].Tag = flags, tag
	}
	if e.Pattern == pingInBulk {
		recvs = append(recvs, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: pingTag, Buf: payload(small), ID: uint64(len(recvs))})
	}
	if err := e.post(recvs...); err != nil {
		return err
	}
	for again := make([]rxd.Op, len(e.entries)); ; {
		entries, err := e.completions()
		if err != nil {
			return err
		}
		messages := 0
		for i := range entries {
			switch c := &entries[i]; {
			case c.Flags&cq.Recv == 0:
			case c.Tag == pingTag:
				err = e.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.Inject, Tag: pingTag, Peer: c.Peer, Buf: c.Buf}, recvs[c.ID])
			case c.Len != e.Size:
				err = e.checkLen(c.Len)
			default:
				again[messages].Kind, again[messages].Flags, again[messages].Tag, again[messages].Buf = rxd.OpRecv, flags, tag, c.Buf
				messages++
			}
			if err != nil {
				return err
			}
		}
		if err := e.post(again[:messages]...); err != nil {
			return err
		}
		e.m.count(messages, messages*e.Size)
		if (e.Variant == "rails" || e.Variant == "watched") && messages > 0 {
			e.m.progress()
		}
	}
}

// sendStreams keeps a window of messages in flight from each of its endpoints.
// They share a queue, so one goroutine drives them all.
func sendStreams(j job, m *meter) error {
	cfg, flows := j.config(), max(j.Flows, 1)
	if flows > 1 {
		cfg.TxCQ = cq.New(flows * j.Window)
		cfg.RxCQ = cfg.TxCQ
	}
	type sender struct {
		*endpoint
		ops  []rxd.Op // a window's worth, all alike
		done int      // since the last post
		flow *atomic.Int64
	}
	senders, endpoints, msg := make([]sender, flows), make([]*endpoint, flows), payload(j.Size)
	flags, tag := j.streamLabel()
	for i := range senders {
		e, err := openEndpoint(j, m, cfg)
		if err != nil {
			return err
		}
		endpoints[i], senders[i] = e, sender{endpoint: e, done: j.Window, flow: m.newFlow()}
		for range j.Window {
			senders[i].ops = append(senders[i].ops, rxd.Op{Kind: rxd.OpSend, Flags: flags, Tag: tag, Peer: e.peer, Buf: msg, ID: uint64(i)})
		}
	}
	m.counters = func() metrics { return countersOf(endpoints...) }
	m.ready(greeting{})
	for {
		for i := range senders {
			if s := &senders[i]; s.done > 0 {
				if err := s.post(s.ops[:s.done]...); err != nil {
					return err
				}
				s.flow.Add(int64(s.done * j.Size))
				s.done = 0
			}
		}
		entries, err := endpoints[0].completions()
		if err != nil {
			return err
		}
		for i := range entries {
			senders[entries[i].ID].done++
		}
		m.count(len(entries), len(entries)*j.Size)
	}
}

// pingInBulk times round trips while it keeps a window of large messages going.
func (e *endpoint) pingInBulk() error {
	bulk := rxd.Op{Kind: rxd.OpSend, Peer: e.peer, Buf: payload(e.Size)}
	for range e.Window {
		if err := e.post(bulk); err != nil {
			return err
		}
	}
	trip := []rxd.Op{
		{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: pingTag, Buf: payload(small)},
		{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: pingTag, Buf: payload(small), Peer: e.peer},
	}
	return e.m.timeTrips(func() error {
		if err := e.post(trip...); err != nil {
			return err
		}
		for answered := false; !answered; {
			entries, err := e.completions()
			for i := 0; i < len(entries) && err == nil; i++ {
				if flags := entries[i].Flags; flags&cq.Tagged == 0 {
					err = e.post(bulk)
				} else if flags&cq.Recv != 0 {
					answered = true
				}
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
