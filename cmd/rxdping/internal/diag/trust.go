package diag

import (
	"errors"
	"fmt"
	"net/netip"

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
	if server.Secret == nil {
		return rxd.Config{}, errors.New("a mesh needs the same --secret-file on the servers and on the client")
	}
	return rxd.Config{Secret: server.Secret, OtherSecrets: server.OtherSecrets, KeyLog: server.KeyLog}, nil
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
