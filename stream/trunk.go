package stream

import (
	"cmp"
	"crypto/tls"
	"net"
	"net/netip"
	"sync"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A trunk carries the connections that one transport has dialled to another.
//
// Its messages have a random tag for each direction. A handle outlives a restart
// of its peer and the tag does not, so bytes never reach the wrong process. And
// as each trunk has its own receives, a peer that stops in the middle of a
// message holds up no other.
type trunk struct {
	transport  *Transport
	peer       av.Addr
	tag        uint64 // of the messages that it receives; those that it sends have tag^1
	remoteAddr *net.UDPAddr
	localAddr  func() *net.UDPAddr

	receiver receiver // only the dispatcher uses it

	mu    sync.Mutex
	conns map[uint32]*Conn // those that both sides have open
	// undelivered has the connections that were written to and closed, until the
	// peer has all their bytes or has closed them too.
	undelivered map[uint32]struct{}
	lastID      uint32
	outbox      outbox
	woken       int   // readers that have been woken for data and have yet to run
	dials       int   // connections that wait for the peer's answer
	closing     bool  // Shutdown has closed the connections, and no more may be dialled
	answered    bool  // a message has come from the peer
	probing     bool  // a goroutine is asking whether the peer's port is closed
	err         error // why it ended

	tls *tls.ConnectionState // as of the peer's first message; may be nil
}

const (
	// maxConns bounds the connections of a trunk.
	maxConns = 1 << 17
	// maxTrunks bounds the trunks that one peer may open. It needs one for each
	// of our addresses that it dials.
	maxTrunks = 16
)

// dialled reports whether this side opened the trunk.
func (k *trunk) dialled() bool { return k.tag&1 == 1 }

// The IDs of a trunk's operations, by which each kind is cancelled.
func (k *trunk) receiveID() uint64 { return k.tag }
func (k *trunk) sendID() uint64    { return k.tag | 1<<idBits }
func (k *trunk) watchID() uint64   { return k.tag | 2<<idBits }

// addTrunk makes a trunk, which the caller must start. The caller holds t.mu.
func (t *Transport) addTrunk(peer av.Addr, addr netip.AddrPort, tag uint64) *trunk {
	k := &trunk{transport: t, peer: peer, tag: tag, remoteAddr: net.UDPAddrFromAddrPort(addr), conns: make(map[uint32]*Conn)}
	k.localAddr = sync.OnceValue(func() *net.UDPAddr { return net.UDPAddrFromAddrPort(t.sourceFor(addr)) })
	k.undelivered = make(map[uint32]struct{})
	k.outbox.limit = minInFlight
	t.trunks[tag] = k
	if k.dialled() {
		t.dialled[peer] = k
	} else {
		t.accepted[peer]++
	}
	t.tidySoon()
	return k
}

func (t *Transport) removeTrunk(k *trunk) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.trunks, k.tag)
	if k.dialled() {
		t.stopDialling(k)
		return
	}
	t.accepted[k.peer]--
	if t.accepted[k.peer] == 0 {
		delete(t.accepted, k.peer)
	}
}

// stopDialling has the next dial to k's peer open a new trunk. The caller holds t.mu.
func (t *Transport) stopDialling(k *trunk) {
	if t.dialled[k.peer] == k {
		delete(t.dialled, k.peer)
	}
}

// firstOps returns the operations that start a trunk.
//
// The watch is a receive that nothing matches. Since it names the peer, rxd
// keeps the session alive, and fails it when the peer dies or restarts.
func (k *trunk) firstOps() []rxd.Op {
	ops := append(k.appendReceives(nil), rxd.Op{
		Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: k.peer, Tag: k.watchID(), ID: k.watchID(), Context: (*watchEnded)(k),
	})
	if !k.dialled() {
		return ops
	}
	return append(ops, rxd.Op{
		Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData | rxd.Inject | rxd.Silent, Peer: k.peer,
		Tag: helloTag, Data: version<<idBits | k.tag&^1, ID: k.sendID(), Context: (*sendFailed)(k),
	})
}

// remove forgets a connection that one side has closed.
func (k *trunk) remove(c *Conn) {
	delete(k.conns, c.id)
	k.noteProgress()
}

// drained reports whether the transport could close without any loss to k.
func (k *trunk) drained() bool {
	return k.err != nil || len(k.conns) == 0 && k.outbox.empty()
}

// noteProgress tells whoever waits for the transport to drain to look again.
func (k *trunk) noteProgress() {
	if k.drained() {
		k.transport.drain.notify()
	}
}

// apply carries out a frame that came in the message b, which is nil if it is
// not pooled. It reports whether a connection has taken b over.
func (k *trunk) apply(f frame, b *buffer) (adopted bool, err error) {
	c := k.conns[f.conn]
	switch {
	case f.kind == frameEnd:
		return false, errTrunkEnded
	case f.kind == frameOpen && (c != nil || k.dialled()):
		return false, violation("it opened a connection that is not its to open")
	case f.kind == frameOpen:
		k.accept(f.conn)
		return false, nil
	case c == nil && f.kind == frameClose:
		delete(k.undelivered, f.conn)
		return false, nil
	case c == nil:
		return false, nil // this side has closed it
	case (c.answer != nil) != (f.kind == frameAccept || f.kind == frameRefuse):
		return false, violation("it did not answer a dial first and once")
	}

	switch f.kind {
	case frameAccept:
		c.answerDial(nil)
	case frameRefuse:
		c.answerDial(refusal(f.value))
		k.remove(c)
	case frameData:
		return c.receive(f.data, b)
	case frameWindow:
		if f.value > uint32(maxWindow-c.credit) {
			return false, violation("a window beyond the largest")
		}
		c.credit += int(f.value)
		c.toldBlocked = false
		c.writer.wake()
	case frameBlocked:
		c.window.peerBlocked = true
		c.updateWindow()
	case frameDrop:
		c.fail(errDropped)
		k.remove(c)
	case frameClose:
		c.peerClosed = true
		c.writer.wake()
		k.remove(c)
		fallthrough
	case frameCloseWrite:
		c.peerWriteClosed = true
		c.updateWindow()
		c.reader.wake()
	}
	return false, nil
}

// receive takes bytes for Read. If they are most of the pooled buffer b, and at
// its end, it takes b over instead of copying them.
func (c *Conn) receive(data []byte, b *buffer) (adopted bool, err error) {
	switch {
	case c.peerWriteClosed:
		return false, violation("data after the end of a connection")
	case !c.window.receive(len(data)):
		return false, violation("more data than the window allows")
	}
	adopted = b != nil && len(data) >= cap(b.bytes)/2 && &data[len(data)-1] == &b.bytes[len(b.bytes)-1]
	if adopted {
		c.inbox.adopt(b, len(data))
	} else {
		c.inbox.add(data)
	}
	if c.reader.wake() {
		c.announced = true
		c.trunk.woken++
	}
	return adopted, nil
}

// accept answers the peer's dial.
func (k *trunk) accept(id uint32) {
	c, why := k.transport.listener.Load().offer(k, id)
	if c == nil {
		k.outbox.add(frame{kind: frameRefuse, conn: id, value: uint32(why)})
		return
	}
	k.conns[id] = c
	c.queue(frameAccept, 0)
}

// end fails the trunk's connections and frees all that it holds. Only the
// dispatcher calls it.
func (k *trunk) end(cause error) {
	if k.receiver.ended {
		return
	}
	t := k.transport
	k.stopReceiving()
	t.removeTrunk(k)

	k.mu.Lock()
	k.err = cmp.Or(k.err, cause)
	for _, c := range k.conns {
		c.fail(cause)
	}
	k.conns = nil
	k.outbox.discard()
	if len(k.undelivered) > 0 {
		t.drain.noteLoss(k, cause)
	}
	k.noteProgress()
	k.mu.Unlock()

	// Sends that were posted after the session failed would open a new one.
	t.endpoint.Cancel(k.sendID())
}

// endIfUnused ends a trunk that this side has dialled, if it has no connections.
// The session can then lapse.
func (k *trunk) endIfUnused() {
	k.mu.Lock()
	unused := k.dialled() && k.err == nil && k.drained()
	if unused {
		k.outbox.add(frame{kind: frameEnd})
		k.err = errTrunkEnded
		k.post()
	}
	k.mu.Unlock()
	if unused {
		k.stopReceiving()
		k.transport.removeTrunk(k)
	}
}
