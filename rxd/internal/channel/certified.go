package channel

import "crypto/tls"

// A Certified is a Conn whose peer proves a certificate, if the endpoint has TLS.
type Certified interface {
	// TLS describes the handshake. It is nil until that has passed, and without TLS.
	TLS() *tls.ConnectionState
	// Expect says that operations are meant for a peer with this name. Until it has
	// proved that, no operation starts, and if it cannot, the session ends. Only an
	// endpoint with TLS may call Expect, and it makes no upcall.
	Expect(name string)
	// HasProved reports whether the peer of a live session has passed under a name.
	HasProved(name string) bool
}
