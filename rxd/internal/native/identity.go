package native

import "crypto/tls"

// An identity is what a TLS handshake must prove about a session's peer, and what it has.
type identity struct {
	expected string               // in a handshake that we begin
	state    *tls.ConnectionState // nil until the handshake has passed
	proved   []string             // the names that it has passed under
}

// Expect implements channel.Certified.
func (c *conn) Expect(name string) { c.identity.expected = name }

// TLS implements channel.Certified.
func (c *conn) TLS() (*tls.ConnectionState, []string) {
	if c.identity == nil {
		return nil, nil
	}
	return c.identity.state, c.identity.proved
}

// nameToDial returns what the peer must prove in a handshake that we begin. On a
// session that the peer opened, that is a query, and a name that it has will do.
func (c *conn) nameToDial() string {
	switch id := c.identity; {
	case id.expected != "":
		return id.expected
	case len(id.proved) > 0:
		return id.proved[0]
	}
	return c.ch.opts.TLS.Name("", c.addr.Addr())
}
