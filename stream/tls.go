package stream

import (
	"crypto/tls"
	"net"
)

// PeerTLS describes the handshake in which the other side of c proved its
// certificate, for as long as you keep c. It reports false if c is not from this
// package, if the transport has no Config.TLS, or if it has dialled itself.
func PeerTLS(c net.Conn) (tls.ConnectionState, bool) {
	if conn, ok := c.(*Conn); ok {
		return conn.PeerTLS()
	}
	return tls.ConnectionState{}, false
}

// PeerTLS is the package's PeerTLS.
func (c *Conn) PeerTLS() (tls.ConnectionState, bool) {
	if c.tls == nil {
		return tls.ConnectionState{}, false
	}
	return *c.tls, true
}
