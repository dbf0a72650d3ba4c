package rpc

import (
	"context"
	"crypto/tls"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A peer is the node's account of one session. It lasts until the session ends
// or has no calls for a while. The next call then starts a new account.
//
// For that long the node has a watch posted: a receive that names the peer and
// that no message matches. The watch makes the endpoint ping a quiet session,
// which keeps it open during a slow handler, and it fails when the session ends.
type peer struct {
	handle       av.Addr
	watchID      uint64
	watchCounter cq.Counter           // shows a failure before the watch's entry has been read
	lost         error                // why the watch ended; nil while it is posted
	users        int                  // calls and messages that refer to the peer
	tls          *tls.ConnectionState // the latest seen
	usedLately   bool                 // since the last sweep

	window *semaphore.Weighted // a unit for each of our calls that the peer may still hold
	calls  []*call             // ours that have no outcome yet

	served   map[uint64]*servedCall // by id
	fetching *semaphore.Weighted    // bytes of lent requests that are being read
	unacked  int                    // messages that its frames have made us send
}

// fetchWindow bounds the memory that one peer can have set aside for requests
// whose bytes it has not sent. A single request may be larger.
const fetchWindow = 16 << 20

// peerFor returns the account of the session that a send to handle would use now.
func (n *Node) peerFor(handle av.Addr) *peer {
	p := n.peers[handle]
	if p == nil || p.watchCounter.Errors() > 0 {
		p = n.newPeer(handle)
	}
	p.usedLately = true
	return p
}

func (n *Node) newPeer(handle av.Addr) *peer {
	p := &peer{
		handle:   handle,
		watchID:  newID(),
		window:   semaphore.NewWeighted(int64(n.limits.callsPerPeer)),
		served:   make(map[uint64]*servedCall),
		fetching: semaphore.NewWeighted(fetchWindow),
	}
	n.peers[handle] = p
	n.outbox.add(rxd.Op{
		Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Discard, Peer: handle, Tag: p.watchID,
		ID: p.watchID, Context: p, Counter: &p.watchCounter,
	})
	if n.sweeper == nil {
		n.sweeper = time.AfterFunc(sweepInterval, n.sweep)
	}
	return p
}

// currentTLS returns p's certificate, or nil. It asks each time, since the endpoint
// may replace an idle session unnoticed, but it allocates only after a change.
func (n *Node) currentTLS(p *peer) *tls.ConnectionState {
	state, ok := n.ep.PeerTLS(p.handle)
	if !ok {
		return nil
	}
	if p.tls == nil || &p.tls.PeerCertificates[0] != &state.PeerCertificates[0] {
		p.tls = new(state)
	}
	return p.tls
}

// newID returns an id for a call or a watch. Being random, it cannot be guessed
// by another peer, nor be met again by a late reply after a restart.
func newID() uint64 { return rand.Uint64() }

// watchEnded ends all calls with a peer whose session is over.
func (n *Node) watchEnded(p *peer, err error) {
	if err == nil {
		err = rxd.ErrUnreachable // the peer has guessed the watch's tag
	}
	p.lost = err
	if n.peers[p.handle] == p {
		delete(n.peers, p.handle)
	}
	// A request that has not been acked gets an entry of its own, which tells
	// whether it was sent.
	for _, c := range slices.Clone(p.calls) {
		if c.delivered {
			n.finish(c, mayHaveRun{err})
		}
	}
	for _, s := range p.served {
		n.drop(s, context.Canceled)
	}
}

// sessionOpened finds the calls that an earlier session took with it unnoticed.
// After a long pause of this process the endpoint replaces a session that the
// peer has forgotten, and moves the watch over without failing it.
func (n *Node) sessionOpened(handle av.Addr) {
	n.mu.Lock()
	if p := n.peers[handle]; p != nil {
		for _, c := range p.calls {
			c.doubted = true
			n.queryIfDoubted(c)
		}
	}
	n.unlockAndFlush()
}

// queryIfDoubted waits for the request's delivery, so as not to overtake it.
func (n *Node) queryIfDoubted(c *call) {
	if c.doubted && c.delivered {
		c.doubted = false
		n.send(c.peer, newMessage(roleQuery, &frame{kind: kindQuery, id: c.id}))
	}
}

// sweepInterval is how long, at least, a peer or a worker is kept without use.
// It is below the default time to the first ping, so an idle node sends few.
const sweepInterval = 500 * time.Millisecond

// sweep lets go of idle peers and workers.
func (n *Node) sweep() {
	var watches []uint64
	n.mu.Lock()
	for handle, p := range n.peers {
		if p.users == 0 && !p.usedLately {
			delete(n.peers, handle)
			watches = append(watches, p.watchID)
		}
		p.usedLately = false
	}
	n.dismissIdleWorkers()
	if len(n.peers) > 0 {
		n.sweeper.Reset(sweepInterval)
	} else {
		n.sweeper = nil
	}
	n.mu.Unlock()
	for _, id := range watches {
		n.ep.Cancel(id)
	}
}
