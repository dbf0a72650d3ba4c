// Package addrtab is the table behind av.Vector, with the calls that only
// endpoints may make.
package addrtab

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/container"
)

// A Table maps handles to addresses. Handles count up from 1 and are never
// reused. The zero value is empty.
type Table struct {
	version atomic.Uint64

	mu      sync.RWMutex
	last    uint64
	entries container.Map[uint64, Entry]
	handles container.Map[netip.AddrPort, uint64] // the inserted handle, or else the newest stranger's
}

// An Entry is what a handle stands for.
type Entry struct {
	Addr     netip.AddrPort
	Name     string // what the peer's certificate must have, if that is not Addr
	Stranger bool   // an endpoint made it, and it ends with that session
}

// Canonical returns the one spelling of addr that tables and links use.
// Links report no zone for an address that needs none.
func Canonical(addr netip.AddrPort) netip.AddrPort {
	ip := addr.Addr().Unmap()
	if ip.Zone() != "" && (ip.IsGlobalUnicast() || ip.IsLoopback()) {
		ip = ip.WithZone("")
	}
	return netip.AddrPortFrom(ip, addr.Port())
}

// Version changes whenever the application inserts or removes a handle, so
// that endpoints can cache lookups without a lock.
func (t *Table) Version() uint64 { return t.version.Load() }

// Insert returns the lasting handle of addr. A stranger's handle for the same
// address becomes that handle.
func (t *Table) Insert(addr netip.AddrPort) uint64 { return t.InsertNamed(addr, "") }

// InsertNamed is Insert for the result of looking up a name. An empty name
// leaves an earlier one in place.
func (t *Table) InsertNamed(addr netip.AddrPort, name string) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.handles.Get(addr)
	if h == 0 {
		h = t.add(addr)
	} else if e := t.entries.Get(h); !e.Stranger && (name == "" || name == e.Name) {
		return h
	}
	t.entries.Set(h, Entry{Addr: addr, Name: name})
	t.version.Add(1)
	return h
}

func (t *Table) add(addr netip.AddrPort) uint64 {
	t.last++
	t.handles.Set(addr, t.last)
	return t.last
}

// Lookup returns what h stands for.
func (t *Table) Lookup(h uint64) (Entry, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	e := t.entries.Get(h)
	return e, e.Addr.IsValid()
}

// Inserted returns the lasting handle of addr, or 0.
func (t *Table) Inserted(addr netip.AddrPort) uint64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.inserted(addr)
}

func (t *Table) inserted(addr netip.AddrPort) uint64 {
	if h := t.handles.Get(addr); !t.entries.Get(h).Stranger {
		return h
	}
	return 0
}

// Meet returns a handle for a session with addr: the lasting one if there is
// one, and otherwise a new stranger's handle, which the caller must Forget.
func (t *Table) Meet(addr netip.AddrPort) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.inserted(addr)
	if h == 0 {
		h = t.add(addr)
		t.entries.Set(h, Entry{Addr: addr, Stranger: true})
	}
	return h
}

// Follow makes h stand for another address, if it now stands for from.
func (t *Table) Follow(h uint64, from, to netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries.Get(h)
	if e.Addr != from {
		return
	}
	t.remove(h)
	if !e.Stranger && e.Name == "" {
		e.Name = from.Addr().WithZone("").String() // Its certificate has not changed.
	}
	e.Addr = to
	t.entries.Set(h, e)
	if t.inserted(to) == 0 {
		t.handles.Set(to, h)
	}
	if !e.Stranger {
		t.version.Add(1)
	}
}

// Forget removes h if it is still a stranger's handle.
func (t *Table) Forget(h uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries.Get(h).Stranger {
		t.remove(h)
	}
}

// Remove removes h and reports whether it was there.
func (t *Table) Remove(h uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.entries.Get(h).Addr.IsValid() {
		return false
	}
	t.remove(h)
	t.version.Add(1)
	return true
}

func (t *Table) remove(h uint64) {
	if addr := t.entries.Get(h).Addr; t.handles.Get(addr) == h {
		t.handles.Delete(addr)
	}
	t.entries.Delete(h)
}

// Len returns the number of handles.
func (t *Table) Len() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.entries.Len()
}
