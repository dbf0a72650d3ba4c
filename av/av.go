// Package av has address vectors: tables that give each peer a small handle,
// by which operations and completions name it.
//
// A handle that you insert lasts until you remove it. A reliable endpoint also
// makes a handle for each stranger that opens a session with it. Such a handle
// names that one session and expires with it, so a server's table does not
// grow and a late reply cannot reach the next process on that port. Inserting
// a stranger's address makes its handle a lasting one.
//
// A peer that moves, as when a NAT gives it a new port, keeps its handle. If
// another then takes its old address, the handle stands for the new address
// from there on, and inserting the old one gives a new handle.
package av

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/internal/addrtab"
)

// An Addr is a handle for a peer. A removed handle never names another peer.
type Addr uint64

// Any matches every peer on a receive. It names none.
const Any Addr = 0

const contextShift = 56

// WithContext returns a handle for context n of the scalable endpoint that a
// names. A plain handle names context 0.
func (a Addr) WithContext(n uint8) Addr {
	return a&(1<<contextShift-1) | Addr(n)<<contextShift
}

// Context returns which context of a scalable endpoint a names.
func (a Addr) Context() uint8 { return uint8(a >> contextShift) }

// ErrUnknown reports a handle that is not in the vector.
var ErrUnknown = errors.New("unknown address handle (never inserted, removed, or its session has ended)")

// A Vector is a table of peers. It is safe for concurrent use, and endpoints
// may share one.
type Vector addrtab.Table

// New returns an empty vector.
func New() *Vector { return new(Vector) }

func (v *Vector) table() *addrtab.Table { return (*addrtab.Table)(v) }

// Insert returns the handle of addr. The same address always gives the same
// handle, and an IPv4-mapped IPv6 address counts as its IPv4 form.
func (v *Vector) Insert(addr netip.AddrPort) (Addr, error) { return v.insert(addr, "") }

func (v *Vector) insert(addr netip.AddrPort, name string) (Addr, error) {
	addr = addrtab.Canonical(addr)
	switch {
	case !addr.IsValid():
		return Any, errors.New("av: insert: the address is not set")
	case addr.Addr().IsUnspecified():
		return Any, fmt.Errorf("av: insert %v: a wildcard address names no peer", addr)
	case addr.Port() == 0:
		return Any, fmt.Errorf("av: insert %v: port 0 names no peer", addr)
	}
	return Addr(v.table().InsertNamed(addr, name)), nil
}

// Resolve looks up "host:port" and inserts the result. Of several addresses it
// takes the first that this host has a route to, and IPv4 before IPv6.
//
// An endpoint with certificates expects the host's name of whoever the handle
// reaches. A handle keeps its name for life, so once such an endpoint uses the
// vector, each name of an address has a handle of its own, and so has the bare address.
func (v *Vector) Resolve(ctx context.Context, hostport string) (Addr, error) {
	name, ips, port, err := addrtab.Resolve(ctx, "udp", hostport)
	switch {
	case err != nil:
		return Any, fmt.Errorf("av: resolve %q: %w", hostport, err)
	case len(ips) == 0:
		return Any, fmt.Errorf("av: resolve %q: missing host", hostport)
	}
	return v.insert(netip.AddrPortFrom(addrtab.Choose(ips), port), name)
}

// Lookup returns the address that a stands for.
func (v *Vector) Lookup(a Addr) (netip.AddrPort, bool) {
	e, ok := v.table().Lookup(uint64(a.WithContext(0)))
	return e.Addr, ok
}

// Remove takes a out of the vector. Operations already accepted for it run to
// their end; new ones are refused. Messages from that peer that are still waiting
// stay for receives from [Any]. A later handle for the same address is sure to
// name them only if their session has lasted until then.
func (v *Vector) Remove(a Addr) error {
	if !v.table().Remove(uint64(a.WithContext(0))) {
		return fmt.Errorf("av: remove %d: %w", a, ErrUnknown)
	}
	return nil
}

// Len returns the number of handles, those of strangers included.
func (v *Vector) Len() int { return v.table().Len() }
