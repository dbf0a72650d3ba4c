package tlsauth

import (
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"
)

// Reverify reports whether a handshake that has passed would pass now.
func (p *Policy) Reverify(state *tls.ConnectionState) bool {
	now := time.Now()
	if p.client.Time != nil {
		now = p.client.Time()
	}
	isValid := func(chain []*x509.Certificate) bool {
		return !slices.ContainsFunc(chain, func(cert *x509.Certificate) bool { return now.After(cert.NotAfter) })
	}
	if len(state.VerifiedChains) == 0 {
		return isValid(state.PeerCertificates[:1])
	}
	return slices.ContainsFunc(state.VerifiedChains, isValid)
}
