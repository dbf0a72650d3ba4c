package rxd

import (
	"cmp"
	"hash/maphash"
	"math"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// steering says which shard has a session. The kernel steers most packets by the
// receiver's id. Those that have none yet come to the front, which passes them on by
// the sender's id alone, so that an address which has proved nothing leaves no state.
type steering struct {
	byShard [math.MaxUint8 + 1]atomic.Pointer[Endpoint]
	byHint  [wire.MaxShards]atomic.Pointer[Endpoint]
	// spreading says that private sessions no longer all go to the front. It stays set.
	spreading atomic.Bool

	// The front's lock guards these, which count the Hellos of sessions that have yet to open.
	hellos     int
	hellosFrom clock.Instant
}

const (
	// frontSessions is how many sessions a program has before they are spread.
	frontSessions = 4
	// helloMemory is about how long an opening takes at the most.
	helloMemory      = 100 * time.Millisecond
	hellosPerOpening = 2
)

// steer passes a packet on if it is another shard's, and reports whether it has dealt with it.
func (e *Endpoint) steer(h wire.Header, p udpx.Packet) (passed bool) {
	if e.inbox.forwarding {
		return false // It has been passed on already.
	}
	set := e.set
	to := set.shardWithNumber(wire.ShardOf(h.Session))
	switch purpose, hint := wire.PurposeOf(h.Number); {
	case h.Session != 0:
	case h.Type == wire.TypeReset: // It names only the peer's id.
		e.eachOtherShard(func(other *Endpoint) { other.takeForwarded(p) })
		return false
	case purpose == wire.ForQuery:
		to = set.shardWithNumber(hint)
	case set.vacated.Load():
		return false // The engine that keeps its flow is the one that it has come to.
	case purpose == wire.ForMember || purpose == wire.ForPrivate && e.spreadsOpenings():
		to = set.shardForHint(hint)
	}
	if to != e {
		to.takeForwarded(p)
	}
	return to != e
}

// eachOtherShard calls f with the engines that share e's port.
func (e *Endpoint) eachOtherShard(f func(*Endpoint)) {
	for i := range e.shards {
		if other := e.set.steering.byShard[i].Load(); other != nil && other != e {
			f(other)
		}
	}
}

// shardWithNumber returns a shard, or the front if there is none such.
func (set *engineSet) shardWithNumber(n uint8) *Endpoint {
	return cmp.Or(set.steering.byShard[n].Load(), set.front)
}

// spreadsOpenings counts a packet of a private opening, and reports whether those are spread.
func (e *Endpoint) spreadsOpenings() bool {
	s := &e.set.steering
	if e == e.front && !s.spreading.Load() {
		if now := e.engine.Now(); now.Sub(s.hellosFrom) > helloMemory {
			s.hellos = 0
			s.hellosFrom = now
		}
		s.hellos++
		s.spreading.Store(max(int(e.peers.live.Load()), s.hellos/hellosPerOpening-1) >= frontSessions)
	}
	return s.spreading.Load()
}

// shardForHint returns the shard for an opening, and starts it if need be. It returns
// nil while another engine is being started, since the caller may hold that one's lock.
func (set *engineSet) shardForHint(hint uint8) *Endpoint {
	i := int(hint) % set.limit
	slot := &set.steering.byHint[i]
	if e := slot.Load(); e != nil {
		return e
	}
	if !set.mu.TryLock() {
		return nil
	}
	defer set.mu.Unlock()
	e := set.steering.byShard[i%set.shards].Load()
	if i > 0 && !set.isFull() && !set.vacated.Load() {
		if started := set.start(role{set: set, shard: set.shards, shards: set.limit}); started != nil {
			e = started
			set.steering.byShard[set.shards].Store(e)
			set.shards++
		}
	}
	slot.CompareAndSwap(nil, e)
	return slot.Load()
}

var dialSeed = maphash.MakeSeed()

// shardForDial returns the engine for the private session that we dial with a key.
func (set *engineSet) shardForDial(key dialKey) *Endpoint {
	s := &set.steering
	if set.front.shards == 0 {
		return set.front
	}
	if set.front.peers.live.Load() >= frontSessions {
		s.spreading.Store(true)
	}
	if s.spreading.Load() {
		if e := set.shardForHint(uint8(maphash.Comparable(dialSeed, key))); e != nil {
			return e
		}
	}
	return set.front
}
