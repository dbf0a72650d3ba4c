package diag

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/rxd"
)

// ErrMeshNeedsProof refuses a mesh to an endpoint that anyone may talk to.
//
// The proof of belonging to the servers' group does two jobs. A server's own
// endpoint demands it, so whoever has delivered a request holds it. The endpoints
// from which it pings demand it too, so a host that lacks it gets nothing but
// attempts to open a session.
var ErrMeshNeedsProof = errors.New("a mesh needs the same --secret-file, or --cert and --ca, on the servers and on the client")

func demandsProof(cfg rxd.Config) bool { return cfg.Secret != nil || cfg.TLS != nil }

// insertServer returns the handle of a server, whose certificate must have the name if there is one.
func insertServer(ep *rxd.Endpoint, server netip.AddrPort, name string) (av.Addr, error) {
	if name == "" || !server.IsValid() || server.Port() == 0 || server.Addr().IsUnspecified() {
		return ep.AV().Insert(server) // It says what is wrong with the address, if anything is.
	}
	return av.Addr((*addrtab.Table)(ep.AV()).InsertNamed(addrtab.Canonical(server), name)), nil
}

// checkMeshPeer refuses an address that cannot be another server of the client's.
func checkMeshPeer(peer, client netip.AddrPort) error {
	switch ip := peer.Addr().Unmap(); {
	case ip.IsLoopback() && !client.Addr().IsLoopback():
		return fmt.Errorf("%q means the client's host to the client, and this host to the server", peer)
	case peer.Port() == 0 || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() && !ip.IsLoopback():
		return fmt.Errorf("%q is not the address of one server", peer)
	}
	return nil
}
