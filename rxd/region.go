package rxd

import (
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/progress"
)

// Access is what peers may do to a region.
type Access uint8

// The rights. An atomic needs RemoteWrite, and RemoteRead too if it fetches.
// AtomicRead needs only RemoteRead.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
)

// A Region is memory that peers who know its key may use, with no part taken
// by the application. It is safe for concurrent use.
//
// The memory stays yours, but peers change it at any time. Touch bytes that they
// may be using only inside Do, or with sync/atomic if they use atomics, or after
// a message, entry or counter has told you that they are done.
type Region struct {
	group  *group
	key    uint64
	access Access
	owner  owner
	size   uint64
	closed atomic.Bool
	count  atomic.Pointer[regionCounter]

	mu  sync.Mutex
	mem []byte
}

type regionCounter struct {
	counter *cq.Counter
	access  Access
}

// Register opens mem to peers under a random key. Every context of a scalable
// endpoint serves it.
func (e *Endpoint) Register(mem []byte, access Access) (*Region, error) {
	return e.registerAtRandom(mem, access, owner{})
}

// RegisterFor is Register for one peer. Any other is answered as if the key did
// not exist. A stranger's handle gives the region to that session's peer until the
// session ends. An inserted handle gives it to whoever a send to that handle would
// reach, until the handle is removed.
func (e *Endpoint) RegisterFor(peer av.Addr, mem []byte, access Access) (*Region, error) {
	home := e.engineOf(peer)
	home.engine.Lock()
	d, err := home.resolve(peer)
	home.peers.releaseAddress(d.address)
	home.engine.Unlock()
	if err != nil {
		return nil, fmt.Errorf("rxd: register: %w", err)
	}
	return e.registerAtRandom(mem, access, owner{handle: peer, stranger: d.bound})
}

// An owner says who may use a region: one peer, or those that are known. The zero
// value allows all.
type owner struct {
	anyKnown bool // see session.isKnown
	handle   av.Addr
	stranger *session // the one that had the handle, if that was not inserted
}

// admits reports whether s leads to the owner.
func (o *owner) admits(s *session) bool {
	if o.handle == av.Any {
		return !o.anyKnown || s.isKnown()
	}
	if s.currentHandle() == o.handle {
		return s == o.stranger || s.hasProved(s.expected)
	}
	// The owner may have come from another of its addresses.
	d, err := s.e.resolve(o.handle)
	if err != nil {
		return false
	}
	defer s.e.peers.releaseAddress(d.address)
	if d.bound != nil {
		return d.bound.peer == s.peer && d.bound.address != s.address
	}
	if slices.Contains(d.address.sessions, s) || s.wasDialledFor(&d) {
		return s.hasProved(d.name)
	}
	return slices.ContainsFunc(d.address.sessions, func(other *session) bool { return other.peer == s.peer && other.hasProved(d.name) })
}

// isKnown reports whether s's peer has proved a secret or a certificate, or has an
// address that the application has inserted.
func (s *session) isKnown() bool {
	if s.e.hasSecret || s.cert.state != nil && len(s.cert.state.PeerCertificates) > 0 {
		return true
	}
	s.checkHandle()
	return !s.stranger || slices.ContainsFunc(s.peer.addresses, s.e.peers.isInserted)
}

func (e *Endpoint) registerAtRandom(mem []byte, access Access, o owner) (*Region, error) {
	var key uint64
	e.engine.Lock()
	_ = binary.Read(e.random, binary.LittleEndian, &key)
	e.engine.Unlock()
	return e.register(mem, access, key, o)
}

// RegisterKey is Register with a key of your choice, as libfabric programs
// expect. Such a key may be guessed, so the region serves only peers whose address
// you have inserted, or who have proved a secret or a certificate. Any other is
// answered as if the key did not exist.
func (e *Endpoint) RegisterKey(mem []byte, access Access, key uint64) (*Region, error) {
	return e.register(mem, access, key, owner{anyKnown: true})
}

func (e *Endpoint) register(mem []byte, access Access, key uint64, o owner) (*Region, error) {
	if access == 0 || access&^(RemoteRead|RemoteWrite) != 0 {
		return nil, fmt.Errorf("rxd: register: access %#x is not RemoteRead, RemoteWrite or both", uint8(access))
	}
	if e.engine.Stopped() {
		return nil, fmt.Errorf("rxd: register: %w", net.ErrClosed)
	}
	r := &Region{group: e.group, key: key, access: access, owner: o, size: uint64(len(mem)), mem: mem}
	if _, taken := e.group.regions.LoadOrStore(key, r); taken {
		return nil, fmt.Errorf("rxd: register key %#x: another region has that key", key)
	}
	return r, nil
}

// Key returns what a peer puts in Op.Key.
func (r *Region) Key() uint64 { return r.key }

// Do calls f with remote access held off. An atomic, read or write of up to
// 4 KiB to one span happens wholly before or after it.
//
// An endpoint that needs the region stalls until f returns, so f must be quick,
// and must not use the endpoint, its queues or its counters. After Close, mem is nil.
func (r *Region) Do(f func(mem []byte)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f(r.mem)
}

// SetCounter makes c count each remote operation on r that uses one of the
// given rights, once it is done. A nil counter stops the counting.
func (r *Region) SetCounter(c *cq.Counter, access Access) {
	if c == nil {
		r.count.Store(nil)
		return
	}
	for i := range r.group.contexts {
		if e := r.group.contexts[i].Load(); e != nil {
			(*progress.Counter)(c).Bind(&e.engine)
		}
	}
	r.count.Store(&regionCounter{c, access})
}

// Close ends remote access. Once it returns, no peer touches the memory, and
// operations that were under way fail.
func (r *Region) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed.Swap(true) {
		return fmt.Errorf("rxd: close region: %w", net.ErrClosed)
	}
	r.mem = nil
	r.group.regions.Delete(r.key)
	return nil
}
