package tlsauth

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
)

// A Proof is a handshake that has passed, with what it takes to tell whether it still would.
type Proof struct {
	State tls.ConnectionState

	config  *tls.Config                 // the settings in force, for our role
	hello   *tls.ClientHelloInfo        // nil if we dialled
	request *tls.CertificateRequestInfo // nil unless we dialled
	shown   []byte                      // our certificate
}

// watch has the handshake that will run under c fill in the proof. c must be its own copy.
func (proof *Proof) watch(c *tls.Config) {
	proof.config = c.Clone()
	if get := c.GetCertificate; get != nil {
		c.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			cert, err := get(hello)
			proof.shown = leafOf(cert)
			return cert, err
		}
	}
	if get := c.GetClientCertificate; get != nil {
		c.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			cert, err := get(request)
			proof.request, proof.shown = request, leafOf(cert)
			return cert, err
		}
	}
}

func leafOf(cert *tls.Certificate) []byte {
	if cert == nil || len(cert.Certificate) == 0 {
		return nil
	}
	return cert.Certificate[0]
}

// Reverify reports whether a handshake would pass now, and show the same certificate
// of ours. It runs the Config's callbacks, and so may block.
func (p *Policy) Reverify(proof *Proof) bool {
	c := proof.config
	if proof.hello != nil {
		switch current, err := serverConfig(p.given, proof.hello); {
		case isAboutContext(err):
		case err != nil || current.ClientAuth != c.ClientAuth || !current.ClientCAs.Equal(c.ClientCAs):
			return false
		default:
			c = current
		}
	}
	return isUnexpired(c, &proof.State) && proof.isStillShown(c) && runVerifiers(c, proof.State) == nil
}

// isAboutContext reports whether a callback has failed only because the context in its
// argument ended with the handshake. That says nothing against the certificates.
func isAboutContext(err error) bool { return errors.Is(err, context.Canceled) }

func (proof *Proof) isStillShown(c *tls.Config) bool {
	var cert *tls.Certificate
	var err error
	if proof.hello != nil && c.GetCertificate != nil {
		cert, err = c.GetCertificate(proof.hello)
	} else if proof.request != nil {
		cert, err = c.GetClientCertificate(proof.request)
	}
	return isAboutContext(err) || err == nil && bytes.Equal(leafOf(cert), proof.shown)
}

func isUnexpired(c *tls.Config, state *tls.ConnectionState) bool {
	now := c.Time()
	isValid := func(chain []*x509.Certificate) bool {
		return !slices.ContainsFunc(chain, func(cert *x509.Certificate) bool { return now.After(cert.NotAfter) })
	}
	if len(state.VerifiedChains) == 0 {
		return isValid(state.PeerCertificates[:1])
	}
	return slices.ContainsFunc(state.VerifiedChains, isValid)
}

// isOfSamePeer reports whether a new handshake is with the client of this one: it has
// the same certificate, or a renewed one that would pass as a client's.
func (proof *Proof) isOfSamePeer(state *tls.ConnectionState) bool {
	c, leaf := proof.config, state.PeerCertificates[0]
	if leaf.Equal(proof.State.PeerCertificates[0]) {
		return true
	}
	if c.ClientCAs == nil || !SameHolder(state, &proof.State) {
		return false
	}
	opts := verifyOptions(c, state.PeerCertificates)
	opts.Roots, opts.KeyUsages = c.ClientCAs, []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	_, err := leaf.Verify(opts)
	return err == nil
}
