// Package shm is a link that reaches peers on the same host through shared
// memory, and everyone else through the network.
//
//	ep, err := rxd.Open(rxd.Config{Addr: ":9000", Driver: shm.Driver{}})
//
// Peers keep their UDP addresses. On the first send to an address of this host,
// the link looks for an shm link bound there, and uses it if it belongs to the
// same user in the same network namespace. Each sender then writes to a queue
// of its own in sealed memory. While both sides poll, a datagram costs no
// system call; a receiver that sleeps is woken through a Unix socket.
//
// A full queue refuses a datagram, as a full socket buffer drops one, so a
// stuck peer holds up nobody else. Nothing is named in any file system, and a
// process that is killed leaves nothing behind.
//
// Shared memory needs Linux. Elsewhere the link uses the network for every
// peer, and says so in LinkInfo.Fallback.
package shm

import (
	"errors"
	"fmt"

	"github.com/udpfab/udpfab/internal/links"
	"github.com/udpfab/udpfab/udpx"
)

// ErrNoPeer is why a send fails under Driver.Only: no shm link of this user is
// bound to the address, on this host and in this network namespace.
var ErrNoPeer = errors.New("no shared-memory peer at that address")

// A Driver opens shared-memory links. The zero value works, and one value may
// open any number of links, concurrently.
type Driver struct {
	// Network opens the link that holds the address and carries the traffic
	// of other peers. Nil means udpx.Sockets.
	Network udpx.Driver
	// Only forces shared memory. Nothing is sent to or taken from the network,
	// and Open fails where shared memory cannot be had.
	Only bool
}

// Open implements udpx.Driver.
func (d Driver) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	if d.Network == nil {
		d.Network = udpx.Sockets{}
	}
	network, err := d.Network.Open(cfg)
	if err != nil {
		return nil, err
	}
	l, err := open(network, cfg, d.Only)
	switch {
	case err == nil:
		return l, nil
	case d.Only:
		_ = network.Close()
		return nil, fmt.Errorf("shm: %w", err)
	}
	return links.Fallback{Link: network, Reason: "no shared memory: " + err.Error()}, nil
}
