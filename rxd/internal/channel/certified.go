package channel

import "github.com/udpfab/udpfab/internal/tlsauth"

// A Certified is a Conn whose peer proves a certificate, if the endpoint has TLS.
type Certified interface {
	// Expect sets the name that the peer must prove in the handshakes that we begin.
	// If it cannot, a session that Dial has just returned does not open.
	Expect(name string)
	// TLS describes the handshake, and lists the names that the peer has passed
	// under in it. Both are nil until it has passed, and without TLS.
	TLS() (proof *tlsauth.Proof, names []string)
}
