package stream

import (
	"crypto/tls"
	"net"
	"net/netip"
	"syscall"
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
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	if c.trunk.tls == nil {
		return tls.ConnectionState{}, false
	}
	return *c.trunk.tls, true
}

// notePeerTLS keeps the certificate, which the endpoint forgets some time after the session.
func (k *trunk) notePeerTLS() {
	if state, ok := k.transport.endpoint.PeerTLS(k.peer); ok {
		k.tls = &state
	}
}

// checkName closes c unless its peer's certificate is valid for the host that was
// dialled. The session is shared, and may have been opened under another name.
func (t *Transport) checkName(c *Conn, hostport string, ip netip.Addr) error {
	if t.policy == nil {
		return nil
	}
	state, ok := c.PeerTLS()
	if !ok {
		return nil // The transport has dialled itself.
	}
	host, _, _ := net.SplitHostPort(hostport)
	if _, err := netip.ParseAddr(host); err == nil {
		host = ""
	}
	if err := t.policy.CheckAsDialled(state, t.policy.Name(host, ip)); err != nil {
		_ = c.Close()
		return &failure{syscall.ECONNREFUSED, err}
	}
	return nil
}
