package channel

import "crypto/tls"

// A Certified is a Conn whose peer proves a certificate, if the endpoint has TLS.
type Certified interface {
	// TLS describes the handshake. It is nil until that has passed, and without TLS.
	TLS() *tls.ConnectionState
	// Expect says that operations are meant for a peer with this name, and reports
	// whether the peer has proved it yet. Until it has, no operation starts, and if
	// it cannot, the session ends. Only an endpoint with TLS may call Expect.
	Expect(name string) (proved bool)
}
