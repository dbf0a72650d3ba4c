// Package addrtab is the table behind av.Vector, with the calls that only
// endpoints may make.
package addrtab

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/container"
)

// A Table maps handles to addresses. Handles count up from 1 and are never
// reused. The zero value is empty.
type Table struct {
	version  atomic.Uint64
	sessions atomic.Uint64 // how many handles NewSessionHandle has made
	byName   atomic.Bool   // see SeparateNames

	mu        sync.RWMutex
	last      uint64
	entries   container.Map[uint64, Entry]
	lasting   container.Map[netip.AddrPort, []uint64] // oldest first; a list is replaced, and never changed
	strangers container.Map[netip.AddrPort, uint64]   // the newest
}

// An Entry is what a handle stands for.
type Entry struct {
	Addr     netip.AddrPort
	Name     string // what the peer's certificate must have, if that is not Addr
	Stranger bool   // an endpoint made it, and it ends with that session
	apart    bool   // an insert of Addr does not take it over
}

// Ambiguous is the Name of a handle that was given out for several names. No
// certificate can have it.
const Ambiguous = "several names"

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

// SeparateNames has each name of an address get a handle of its own from now on.
// An endpoint that checks names calls it. Without one, names make no difference,
// and an address has one handle.
func (t *Table) SeparateNames() { t.byName.Store(true) }

// InsertNamed returns the lasting handle of addr. A stranger's handle for the same
// address becomes that handle. The name is the one that was looked up, or empty.
// An existing handle never gets another name that a certificate could have.
func (t *Table) InsertNamed(addr netip.AddrPort, name string) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, h := range t.lasting.Get(addr) {
		switch e := t.entries.Get(h); {
		case e.Name == name:
			return h
		case !t.byName.Load():
			t.entries.Set(h, Entry{Addr: addr, Name: Ambiguous})
			return h
		}
	}
	h := t.strangers.Get(addr)
	t.strangers.Delete(addr)
	h = t.add(h, Entry{Addr: addr, Name: name})
	t.version.Add(1)
	return h
}

// add has h stand for e, or a new handle if h is 0, and returns that.
func (t *Table) add(h uint64, e Entry) uint64 {
	if h == 0 {
		t.last++
		h = t.last
	}
	t.entries.Set(h, e)
	switch {
	case e.apart:
	case e.Stranger:
		t.strangers.Set(e.Addr, h)
	default:
		t.lasting.Set(e.Addr, append(slices.Clip(t.lasting.Get(e.Addr)), h))
	}
	return h
}

// NewSessionHandle returns a handle that stands for no address, and differs from all others.
func (t *Table) NewSessionHandle() uint64 {
	const beyondEntries = 1 << 55
	return beyondEntries | t.sessions.Add(1)
}

// Lookup returns what h stands for.
func (t *Table) Lookup(h uint64) (Entry, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	e := t.entries.Get(h)
	return e, e.Addr.IsValid()
}

// Inserted returns the oldest lasting handle of addr, or 0.
func (t *Table) Inserted(addr netip.AddrPort) uint64 {
	if all := t.AllInserted(addr); len(all) > 0 {
		return all[0]
	}
	return 0
}

// AllInserted returns the lasting handles of addr, oldest first. The result must not be changed.
func (t *Table) AllInserted(addr netip.AddrPort) []uint64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.lasting.Get(addr)
}

// Meet returns a handle for a session with addr: the oldest lasting one that
// fits, or else a new stranger's handle, which the caller must Forget.
func (t *Table) Meet(addr netip.AddrPort, fits func(Entry) bool) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, h := range t.lasting.Get(addr) {
		if fits(t.entries.Get(h)) {
			return h
		}
	}
	return t.add(0, Entry{Addr: addr, Stranger: true})
}

// MeetApart returns a new stranger's handle that stays one, even if addr is inserted.
func (t *Table) MeetApart(addr netip.AddrPort) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.add(0, Entry{Addr: addr, Stranger: true, apart: true})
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
	t.add(h, e)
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
	addr := t.entries.Get(h).Addr
	if t.strangers.Get(addr) == h {
		t.strangers.Delete(addr)
	}
	rest := slices.DeleteFunc(slices.Clone(t.lasting.Get(addr)), func(other uint64) bool { return other == h })
	if len(rest) > 0 {
		t.lasting.Set(addr, rest)
	} else {
		t.lasting.Delete(addr)
	}
	t.entries.Delete(h)
}

// Len returns the number of handles.
func (t *Table) Len() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.entries.Len()
}
