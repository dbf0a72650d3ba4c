package rxd

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native"
)

// A session runs on one engine at each end. So a client that is busy with one server opens
// further sessions, from other ports, which the server gives to other shards. Together
// they are a family. The first is the parent: it has the handle, the events and the
// operations of rxd, and lasts while any other does. The members carry only streams.

// A family is a session and the further ones that share its streams.
type family struct {
	parent   *attachment
	width    int // how many sessions are worth having
	handle   atomic.Uint64
	version  atomic.Uint64 // of the address vector, when handle was last right
	asked    atomic.Uint64 // the latest version for which the parent was asked to look again
	retired  atomic.Bool
	members  atomic.Pointer[[]*attachment] // the open ones
	idHere   uint64                        // the parent's id at this end
	idAtPeer uint64

	mu        sync.Mutex // It is taken under an engine's lock, and never the other way round.
	opening   chan struct{}
	openingAt time.Time
	opened    uint8     // counts members from a random start, for their hints
	failedAt  time.Time // when a member last could not open, as through a balancer or a firewall
}

const (
	// streamsPerSession is how many streams are in use on each session before another opens.
	streamsPerSession = 4
	// callsBeforeMember is how many calls a parent carries to a server that has shards,
	// since only a member can be given to one.
	callsBeforeMember = 256
	// memberWait is how long a dial waits for a member before it takes a busier session.
	memberWait = 100 * time.Millisecond
	// memberRetry is how long no member is tried after one could not open.
	memberRetry = time.Minute
)

// foundFamily makes a session that has opened a parent, if either end has several engines.
func (a *attachment) foundFamily() {
	set, peer := a.e.set, a.native.Peer()
	width := min(max(set.limit, peer.Engines), wire.MaxShards)
	if a.dialled && set.layer.MaxSessions > 0 {
		width = min(width, set.layer.MaxSessions)
	}
	if width == 1 || a.dialled && set.network == nil {
		return
	}
	f := &family{parent: a, width: width, idHere: peer.OurID, idAtPeer: peer.TheirID, opened: uint8(rand.Uint32())}
	f.members.Store(new([]*attachment))
	a.family = f
	a.refreshFamily()
	if !a.dialled {
		set.familyByParentID.Store(f.idHere, f)
	}
}

// refreshFamily lets the members know the parent's handle.
func (a *attachment) refreshFamily() {
	a.family.handle.Store(uint64(a.currentHandle()))
	a.family.version.Store(a.version)
}

// currentHandle returns the parent's handle. After a change to the address vector, it may be a poll behind.
func (f *family) currentHandle() av.Addr {
	if now := f.parent.e.peers.vector.Version(); f.version.Load() != now && f.asked.Swap(now) != now {
		f.atParent(f.parent.refreshFamily)
	}
	return av.Addr(f.handle.Load())
}

// familyOf returns the family of a member that a peer has opened, or nil if it belongs to none. set may be nil.
func (set *engineSet) familyOf(c channel.Conn, parentID uint64) *family {
	if set == nil {
		return nil
	}
	found, _ := set.familyByParentID.Load(parentID)
	f, _ := found.(*family)
	if f == nil || len(*f.members.Load()) >= wire.MaxShards {
		return nil
	}
	if theirs := f.parent.cert.state; theirs != nil {
		if proof, _ := c.(*native.Conn).TLS(); !tlsauth.SameHolder(&proof.State, theirs) {
			return nil
		}
	}
	return f
}

func (a *attachment) isMember() bool { return a != nil && a.family != nil && a.family.parent != a }

// members returns the open members of a's family. a may be nil.
func (a *attachment) members() []*attachment {
	if a == nil || a.family == nil {
		return nil
	}
	return *a.family.members.Load()
}

// changeMembers replaces the list, and has the parent stay open for as long as that has any.
func (f *family) changeMembers(change func([]*attachment) []*attachment) {
	f.mu.Lock()
	f.members.Store(new(change(slices.Clone(*f.members.Load()))))
	f.mu.Unlock()
	f.atParent(func() { f.parent.native.KeepOpen(len(*f.members.Load()) > 0) })
}

// atParent runs do under the parent's lock, soon, unless the parent has ended.
func (f *family) atParent(do func()) {
	f.parent.e.callInPoll(func(clock.Instant) {
		if f.parent.err == nil {
			do()
		}
	})
}

func (f *family) onOpened(member *attachment) {
	f.changeMembers(func(all []*attachment) []*attachment { return append(all, member) })
	if !member.dialled {
		return
	}
	f.endOpening(true)
	if member.e.set.layer.Service == wire.Calls {
		f.atParent(func() {
			f.parent.refreshFamily()
			member.e.set.familyByHandle.Store(f.parent.handle, f)
		})
	}
}

func (f *family) onClosed(a *attachment) {
	switch {
	case a == f.parent:
		f.retired.Store(true)
		a.e.set.familyByParentID.Delete(f.idHere)
		a.e.set.familyByHandle.CompareAndDelete(av.Addr(f.handle.Load()), f)
	case a.opened:
		f.changeMembers(func(all []*attachment) []*attachment { return without(all, a) })
	default:
		f.endOpening(false)
	}
}

// grow begins to open a member if one more can help. It returns a channel that is
// closed when the opening under way has ended, and since when that has run.
func (f *family) grow() (<-chan struct{}, time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := len(*f.members.Load()); f.opening == nil && n < f.width && time.Since(f.failedAt) > memberRetry {
		f.opening = make(chan struct{})
		f.openingAt = time.Now()
		go f.openMember(n)
	}
	return f.opening, f.openingAt
}

// openMember opens the member that is to have place i.
func (f *family) openMember(i int) {
	set, key := f.parent.e.set, f.parent.key
	if set.layer.Service == wire.Connections {
		i++ // The parent has the first.
	}
	e := set.loadDialer(i)
	e.engine.Lock()
	defer e.unlock()
	if _, err := e.dial(newPrivateAddress(key.Address), key.name, f); err != nil {
		f.endOpening(false)
	}
}

// nextMembership is for the one opening that is under way. f may be nil.
func (f *family) nextMembership() (parent uint64, hint uint8) {
	if f == nil {
		return 0, 0
	}
	f.opened++
	return f.idAtPeer, f.opened
}

func (f *family) endOpening(opened bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	close(f.opening)
	f.opening = nil
	if !opened {
		f.failedAt = time.Now()
	}
}

// load returns how many streams a session has or is about to get. It needs no lock.
func (a *attachment) load() int { return a.streams.Len() + int(a.claims.Load()) }

// choose returns the first session with room, which keeps a light load together, or
// else the least loaded. It begins with first, unless that is nil.
func (f *family) choose(first *attachment) (best *attachment, hasRoom bool) {
	best = first
	for _, member := range *f.members.Load() {
		if best != nil && best.load() < streamsPerSession {
			break
		}
		if best == nil || member.load() < best.load() {
			best = member
		}
	}
	return best, best != nil && best.load() < streamsPerSession
}

// claim returns a with its engine locked, or nil if it takes no new stream.
func (a *attachment) claim() *attachment {
	a.claims.Add(1)
	a.e.engine.Lock()
	a.claims.Add(-1)
	if a.isRetired() {
		a.e.engine.Unlock()
		return nil
	}
	return a
}

// sessionForConnection returns a claimed session, or nil. A connection stays where it
// begins, so it waits a little for a session of its own.
func (f *family) sessionForConnection(ctx context.Context) *attachment {
	for {
		a, hasRoom := f.choose(f.parent)
		if hasRoom {
			return a.claim()
		}
		ended, since := f.grow()
		if ended == nil {
			return a.claim()
		}
		select {
		case <-ended:
			continue
		case <-time.After(time.Until(since.Add(memberWait))):
		case <-ctx.Done():
		}
		return a.claim()
	}
}

// memberForCall returns a claimed member for a call to a handle, or nil. It takes no lock but that member's.
func (set *engineSet) memberForCall(to av.Addr) *attachment {
	found, _ := set.familyByHandle.Load(to)
	f, _ := found.(*family)
	if f == nil || f.version.Load() != set.front.peers.vector.Version() || av.Addr(f.handle.Load()) != to {
		return nil
	}
	a, hasRoom := f.choose(nil)
	if a == nil {
		return nil
	}
	if !hasRoom && len(*f.members.Load()) < f.width {
		f.grow()
	}
	return a.claim()
}

// onCall counts a call that a parent of ours carries itself.
func (a *attachment) onCall() {
	f := a.family
	if f == nil || !a.dialled || a.isMember() {
		return
	}
	a.refreshFamily()
	a.calls++
	if a.streams.Len() >= streamsPerSession || a.calls%callsBeforeMember == 0 && a.native.Peer().Engines > 1 {
		f.grow()
	}
}
