package model

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// message is the part of an op that only a send uses. An entry shows which
// message it has by its Data, or else by a length that no other message has.
// Twins have the same length, and only their first idLen bytes tell them apart.
type message struct {
	taker    *op            // the receive that consumed it
	claimer  *op            // the Peek that has reserved it
	place    int            // the stamp of the receive that matched it
	from     netip.AddrPort // as the receiver saw it
	sender   av.Addr        // likewise
	received []byte         // its part of a MultiRecv buffer

	cutShort     bool // its receive had no room for all of it
	mayBeUnnamed bool // only a receive from any peer is sure to find it
}

// receive is the part of an op that only a receive uses.
type receive struct {
	took    []*op
	claimed *op // what a Claim without Peek is for
}

const (
	tags  = 4
	idLen = 8
)

func (w *world) newMessage(n, to *node, size int) *op {
	m := w.newOp(n, rxd.OpSend, to)
	m.size = size
	if w.byLen[size] != nil || w.chance(0.4) {
		m.Flags, m.Data = rxd.HasData, m.ID
	}
	if w.chance(0.5) {
		m.Flags, m.Tag = m.Flags|rxd.Tagged, w.rand.Uint64N(tags)
	}
	if w.chance(0.15) {
		m.Flags |= rxd.DeliveryComplete
	}
	w.lend(m, bytes.Clone(m.content()))
	w.vary(m)
	return m
}

func (o *op) content() []byte { return content(int(o.ID), o.size) }

func (w *world) send(n *node) { w.post(w.newMessage(n, w.peerOf(n), w.size())) }

// flood sends more than a peer's reserved share.
func (w *world) flood(n *node) {
	to, size := w.peerOf(n), pick(w, 0, 3000, 9000, 40_000)
	for left := 300_000; left > 0 && w.bytesLeft > 0 && w.post(w.newMessage(n, to, size)); {
		left -= size + 3000
		w.bytesLeft -= size + 3000
	}
}

// newPlain returns a message with no flags, which endpoints have a short cut for.
// It has the first length from size on that no posted message has.
func (w *world) newPlain(n, to *node, size int) *op {
	m := w.newOp(n, rxd.OpSend, to)
	for m.size = size; w.byLen[m.size] != nil; {
		m.size++
	}
	m.buf = bytes.Clone(m.content())
	m.Buf = m.buf
	return m
}

// stream posts a run of plain messages in one call, and likewise their receives.
func (w *world) stream(n *node) {
	to, count := w.peerOf(n), 1+w.rand.IntN(pick(w, 10, 80))
	var sends, receives []*op
	size, tagged := idLen+w.rand.IntN(pick(w, 20, 200, 1000)), pick(w, 0, 0, 0, rxd.Tagged)
	for range count {
		size++
		if w.twins && len(sends) > 0 && w.chance(0.9) {
			size--
		}
		m := w.newPlain(n, to, size)
		m.Flags, size = tagged, m.size
		sends, receives = append(sends, m), append(receives, w.newOp(to, rxd.OpRecv, nil))
	}
	if to.running() && w.chance(0.8) {
		for _, r := range receives {
			r.size = pick(w, size, size, size, size, max(idLen, size-1))
			r.buf = poisoned(r.size)
			r.Buf = r.buf
		}
		w.postAll(receives[w.rand.IntN(count):])
	}
	w.postAll(sends)
}

func (w *world) inject(n *node) {
	m := w.newPlain(n, w.peerOf(n), w.rand.IntN(pick(w, 100, 2000)))
	m.untracked, m.Flags = true, rxd.Inject|rxd.Silent
	w.post(m)
}

func (w *world) sendEnded(m *op) {
	if m.notSent() && (m.taker != nil || m.claimer != nil) {
		w.failf("guarantee 2: %v arrived, and failed with %v", m, m.err)
	}
	if m.err == nil && m.Flags&rxd.DeliveryComplete != 0 {
		m.peer.confirmed = append(m.peer.confirmed, m)
	}
}

// newReceive returns a receive that matches a random class of messages.
func (w *world) newReceive(n *node, flags rxd.Flags) *op {
	var from *node
	if w.chance(0.25) {
		from = w.peerOf(n)
	}
	r := w.newOp(n, rxd.OpRecv, from)
	r.Flags = flags
	if w.chance(0.5) {
		r.Flags, r.Tag, r.Ignore = flags|rxd.Tagged, w.rand.Uint64N(tags), pick(w, 0, 0, 1, 2, ^uint64(0))
	}
	return r
}

func (w *world) postReceive(r *op) bool {
	if r.Flags&(rxd.Alloc|rxd.Peek|rxd.Discard) == 0 {
		r.size = pick(w, w.rand.IntN(300), 5000, 12_000, w.rand.IntN(w.largest))
		// Mostly a buffer has room for the message that it is likely to get.
		if i := slices.IndexFunc(r.node.inbound, func(m *op) bool { return m.taker == nil && r.matches(m) }); i >= 0 && w.chance(0.7) {
			r.size = max(r.size%5001, r.node.inbound[i].size)
		}
		if w.twins || r.Flags&rxd.MultiRecv != 0 {
			r.size = max(r.size, idLen)
		}
		w.lend(r, poisoned(r.size))
	}
	accepted := w.post(r)
	if accepted && r.Flags&rxd.Peek != 0 && !r.by.neglected {
		w.drain(r.node)
		if r.ended == 0 {
			w.failf("%v has not completed at once", r)
		}
	}
	return accepted
}

func (w *world) receive(n *node) {
	flags := pick(w, 0, 0, 0, 0, rxd.Alloc, rxd.Alloc, rxd.MultiRecv, rxd.Discard)
	if w.twins {
		flags &^= rxd.Discard
	}
	w.postReceive(w.newReceive(n, flags))
}

func (w *world) peek(n *node) {
	if !w.twins {
		w.postReceive(w.newReceive(n, rxd.Peek|pick(w, 0, rxd.Claim, rxd.Discard)))
	}
}

// claim receives a message that a Peek has reserved.
func (w *world) claim(n *node) { w.claimWith(n, rxd.Claim|pick(w, 0, rxd.Alloc, rxd.Discard)) }

// claimWith reports whether it has posted a receive.
func (w *world) claimWith(n *node, flags rxd.Flags) bool {
	if len(n.claims) == 0 {
		return false
	}
	r := w.newOp(n, rxd.OpRecv, nil)
	r.claimed = n.claims[0]
	r.ID, r.Flags = r.claimed.claimer.ID, flags
	accepted := w.postReceive(r)
	if accepted {
		n.claims = n.claims[1:]
	}
	return accepted
}

func (o *op) matches(m *op) bool {
	if o.claimed != nil {
		return o.claimed == m
	}
	return (o.Flags^m.Flags)&rxd.Tagged == 0 && (o.Tag^m.Tag)&^o.Ignore == 0 && (o.peer == nil || o.peer == m.node)
}

// receiveEntry takes one of the entries of r.
func (w *world) receiveEntry(r *op, e *cq.Entry) {
	switch {
	case e.From.IsValid():
		w.matched(r, w.identify(r, e), e)
	case e.Err == nil && r.Flags&rxd.MultiRecv == 0:
		w.failf("%v succeeded without a message", r)
	case r.claimed != nil:
		r.claimed.claimer = nil
	case errors.Is(e.Err, rxd.ErrNoMessage):
		w.checkNoneWaits(r)
	}
	if e.Flags&rxd.More != 0 {
		return
	}
	for _, m := range r.took {
		if !bytes.HasPrefix(m.content(), m.received) {
			w.failf("guarantee 2: %v was overwritten in %v", m, r)
		}
	}
	w.end(r, e.Err)
}

// identify returns the message that an entry describes.
func (w *world) identify(r *op, e *cq.Entry) *op {
	n, got := r.node, e.Buf
	if r.Bufs != nil {
		got = r.buf
	}
	var m *op
	if e.Flags&rxd.HasData != 0 {
		m = w.byData[e.Data]
	} else {
		for _, alike := range w.byLen[e.Len] {
			if m == nil || bytes.HasPrefix(got, alike.content()[:idLen]) {
				m = alike
			}
		}
	}
	const described = rxd.Tagged | rxd.HasData
	if m == nil || m.Kind != rxd.OpSend || m.peer != n || m.size != e.Len || m.Tag != e.Tag || (m.Flags^e.Flags)&described != 0 {
		w.failf("guarantee 2: %v got a message that nobody sent it: %d bytes, flags %v, tag %d, data %d", r, e.Len, e.Flags, e.Tag, e.Data)
	}
	w.checkSender(n, m, e)
	return m
}

// checkSender checks an entry that o has caused at n.
func (w *world) checkSender(n *node, o *op, e *cq.Entry) {
	handle := &n.handles[o.node.index]
	switch {
	case o.notSent():
		w.failf("guarantee 2: %v arrived after it failed with %v", o, o.err)
	case w.nodeAt(e.From.Addr()) != o.node:
		w.failf("%v seems to come from %v", o, e.From)
	case o.node.nat && o.node != n:
		*handle = e.Peer
	case e.Peer != *handle && !n.removed[o.node.index]:
		w.failf("%v came with the handle %d, not %d", o, e.Peer, *handle)
	}
	w.checkStarted(o)
}

// matched takes an entry in which r has found m.
func (w *world) matched(r, m *op, e *cq.Entry) {
	switch {
	case m.taker != nil:
		w.failf("guarantee 2: %v arrived twice, in %v and %v", m, m.taker, r)
	case !r.matches(m):
		w.failf("%v does not match %v", r, m)
	case m.claimer != nil && m.claimer.by == r.by && r.claimed == nil && !m.claimCanceled():
		w.failf("%v got %v, which %v had reserved", r, m, m.claimer)
	}
	if r.claimed == nil {
		m.place, m.from, m.sender = r.posted, e.From, e.Peer
	}
	if r.Flags&(rxd.Peek|rxd.Discard) == rxd.Peek {
		if r.Flags&rxd.Claim != 0 {
			m.claimer, r.by.claims = r, append(r.by.claims, m)
		}
		return
	}
	m.taker, r.took = r, append(r.took, m)
	w.checkBytes(r, m, e)
	w.checkWriteBefore(r.node, m)
}

// claimCanceled reports whether the receive of a reserved message is being
// cancelled. The message's next entry then comes before that receive's own.
func (o *op) claimCanceled() bool {
	return slices.ContainsFunc(o.claimer.by.pending, func(r *op) bool { return r.claimed == o && (r.canceled || r.by.leaving) })
}

func (w *world) checkBytes(r, m *op, e *cq.Entry) {
	got, want := e.Buf, m.content()
	var wantErr error
	switch {
	case r.Flags&rxd.Discard != 0:
		want = nil
	case r.Flags&rxd.Alloc != 0 && m.size > r.node.cfg.MaxMessage:
		want, wantErr = nil, rxd.ErrTooLarge
	case r.Flags&rxd.Alloc != 0:
	case m.size > r.size:
		want, wantErr = want[:r.size], rxd.ErrTruncated
	}
	m.cutShort = wantErr != nil
	if r.Bufs != nil {
		got = r.buf[:len(want)]
	}
	if !errors.Is(e.Err, wantErr) || !bytes.Equal(got, want) {
		w.failf("guarantee 2: %v has %d bytes that are not those of %v; error %v, want %v", r, len(got), m, e.Err, wantErr)
	}
	if r.Flags&rxd.MultiRecv != 0 {
		m.received = got
	}
}
