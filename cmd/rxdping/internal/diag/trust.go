package diag

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/rxd"
)

// meshEndpoint decides whether a server tests other servers, and returns the
// endpoint from which it does. This is the only place that knows what counts as
// proof of belonging to the server's group.
//
// The proof does both jobs. The server's own endpoint demands it, so whoever
// has delivered a request holds it. The returned endpoint demands it too, so a
// host that lacks it gets nothing but attempts to open a session.
func meshEndpoint(server rxd.Config) (rxd.Config, error) {
	if !demandsProof(server) {
		return rxd.Config{}, errors.New("a mesh needs the same --secret-file, or --cert and --ca, on the servers and on the client")
	}
	return rxd.Config{Secret: server.Secret, OtherSecrets: server.OtherSecrets, TLS: server.TLS, KeyLog: server.KeyLog}, nil
}

func demandsProof(cfg rxd.Config) bool { return cfg.Secret != nil || cfg.TLS != nil }

// insertServer returns the handle of a server, whose certificate must have the name if there is one.
func insertServer(ep *rxd.Endpoint, server netip.AddrPort, name string) (av.Addr, error) {
	if name == "" || !server.IsValid() || server.Port() == 0 || server.Addr().IsUnspecified() {
		return ep.AV().Insert(server) // It says what is wrong with the address, if anything is.
	}
	return av.Addr((*addrtab.Table)(ep.AV()).InsertNamed(addrtab.Canonical(server), name)), nil
}

// CheckMeshEndpoint fails if no server would run a mesh for this endpoint.
func CheckMeshEndpoint(client rxd.Config) error {
	_, err := meshEndpoint(client)
	return err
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
