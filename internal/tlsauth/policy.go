// Package tlsauth runs crypto/tls for rxd. It turns a service's tls.Config into
// one under which both sides prove a certificate, and drives a handshake over
// bytes that its caller carries. It opens no socket.
package tlsauth

import (
	"bytes"
	"cmp"
	"crypto/fips140"
	"crypto/tls"
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"net/netip"
	"slices"
	"time"
)

// A Policy says which certificates an endpoint shows and accepts.
type Policy struct {
	given  *tls.Config
	client *tls.Config
}

// NewPolicy returns the policy for cfg, which it neither changes nor keeps.
func NewPolicy(cfg *tls.Config) (*Policy, error) {
	switch {
	case cfg.MaxVersion != 0 && cfg.MaxVersion < tls.VersionTLS13:
		return nil, errors.New("its MaxVersion rules out TLS 1.3, which is the only version spoken")
	case cfg.InsecureSkipVerify && !hasVerifier(cfg):
		return nil, errors.New("it has InsecureSkipVerify and neither VerifyConnection nor VerifyPeerCertificate, so anyone would pass")
	case fips140.Enforced():
		return nil, errors.New("GODEBUG=fips140=only forbids the way in which packets are encrypted")
	}
	cfg = cfg.Clone()
	return &Policy{given: cfg, client: clientConfig(cfg)}, nil
}

// Name returns what a peer's certificate must be valid for: the Config's
// ServerName, or else the name that was resolved, or else the address.
func (p *Policy) Name(resolved string, addr netip.Addr) string {
	return cmp.Or(p.client.ServerName, resolved, addr.WithZone("").String())
}

// HasOneName reports whether all peers must have the same name.
func (p *Policy) HasOneName() bool { return p.client.ServerName != "" }

// RulesOut reports whether CheckAsDialled is sure to fail. It is quick, and runs no callback.
func (p *Policy) RulesOut(state *tls.ConnectionState, name string) bool {
	return !p.client.InsecureSkipVerify && state.PeerCertificates[0].VerifyHostname(name) != nil
}

func hasVerifier(cfg *tls.Config) bool {
	return cfg.VerifyConnection != nil || cfg.VerifyPeerCertificate != nil
}

// commonConfig returns a copy of cfg with what both roles need.
func commonConfig(cfg *tls.Config) *tls.Config {
	c := cfg.Clone()
	c.MinVersion, c.Renegotiation = tls.VersionTLS13, tls.RenegotiateNever
	// A resumed session shows no certificate, and so would outlive a revoked one.
	c.SessionTicketsDisabled, c.ClientSessionCache = true, nil
	c.RootCAs, c.ClientCAs = cmp.Or(cfg.RootCAs, cfg.ClientCAs), cmp.Or(cfg.ClientCAs, cfg.RootCAs)
	if c.Time == nil {
		c.Time = time.Now
	}
	if verify := cfg.VerifyPeerCertificate; verify != nil {
		c.VerifyPeerCertificate = func(raw [][]byte, chains [][]*x509.Certificate) error { return asVerdict(verify(raw, chains)) }
	}
	if verify := cfg.VerifyConnection; verify != nil {
		c.VerifyConnection = func(state tls.ConnectionState) error { return asVerdict(verify(state)) }
	}
	return c
}

func clientConfig(cfg *tls.Config) *tls.Config {
	c := commonConfig(cfg)
	if c.GetClientCertificate != nil || len(c.Certificates) == 0 {
		return c
	}
	// crypto/tls would show nothing to a peer that names other authorities, which
	// would then report a missing certificate in place of a wrong one.
	c.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return choose(c.Certificates, request.SupportsCertificate), nil
	}
	return c
}

var (
	errNoAuthority     = errors.New("Config.TLS has no ClientCAs or RootCAs by which to check a peer that opens a session")
	errSystemAuthority = errors.New("it is from one of the system's authorities, which admit no client unless you set ClientCAs")
)

func serverConfig(cfg *tls.Config, hello *tls.ClientHelloInfo) (*tls.Config, error) {
	if cfg.GetConfigForClient != nil {
		chosen, err := cfg.GetConfigForClient(hello)
		if err != nil {
			return nil, err
		}
		cfg = cmp.Or(chosen, cfg)
	}
	c := commonConfig(cfg)
	preferGetCertificate(c)
	asksForAny := c.ClientAuth == tls.RequestClientCert || c.ClientAuth == tls.RequireAnyClientCert
	asksForChain := c.ClientAuth >= tls.VerifyClientCertIfGiven
	switch {
	case hasVerifier(c) && asksForAny:
		c.ClientAuth = tls.RequireAnyClientCert
	case c.ClientCAs != nil:
		c.ClientAuth = tls.RequireAndVerifyClientCert
		if cfg.ClientCAs == nil {
			refuseSystemAuthorities(c)
		}
	case hasVerifier(c) && c.InsecureSkipVerify && !asksForChain:
		c.ClientAuth = tls.RequireAnyClientCert
	default:
		// The system's authorities would let in anyone who owns a domain.
		return nil, errNoAuthority
	}
	return c, nil
}

// preferGetCertificate has every certificate of c come from its callback, which asks
// the application's first. crypto/tls would not ask that for a peer that dials an
// address, and would go on showing a certificate that has been replaced.
func preferGetCertificate(c *tls.Config) {
	get, fixed := c.GetCertificate, c.Certificates
	if len(fixed) == 0 {
		return
	}
	c.Certificates = nil
	c.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if get != nil {
			if cert, err := get(hello); cert != nil || err != nil {
				return cert, err
			}
		}
		return choose(fixed, hello.SupportsCertificate), nil
	}
}

// choose returns the first certificate that the peer supports, or else the first of all.
func choose(certs []tls.Certificate, supports func(*tls.Certificate) error) *tls.Certificate {
	i := slices.IndexFunc(certs, func(cert tls.Certificate) bool { return supports(&cert) == nil })
	return &certs[max(i, 0)]
}

// refuseSystemAuthorities is for a Config whose RootCAs stand in for ClientCAs.
// Those are often the system's pool with a private authority added.
func refuseSystemAuthorities(c *tls.Config) {
	next := c.VerifyConnection
	c.VerifyConnection = func(state tls.ConnectionState) error {
		opts := verifyOptions(c, state.PeerCertificates)
		opts.KeyUsages = []x509.ExtKeyUsage{x509.ExtKeyUsageAny}
		if _, err := state.PeerCertificates[0].Verify(opts); err == nil {
			return errSystemAuthority
		}
		if next != nil {
			return next(state)
		}
		return nil
	}
}

// verifyOptions returns those that check a peer's chain against the system's authorities.
func verifyOptions(c *tls.Config, chain []*x509.Certificate) x509.VerifyOptions {
	opts := x509.VerifyOptions{Intermediates: x509.NewCertPool(), CurrentTime: c.Time()}
	for _, cert := range chain[1:] {
		opts.Intermediates.AddCert(cert)
	}
	return opts
}

// CheckAsDialled reports whether a peer's certificate would have passed had we
// dialled it by this name. It runs the Config's callbacks, and so may block.
func (p *Policy) CheckAsDialled(state tls.ConnectionState, name string) *Failure {
	if err := p.verifyAsServer(state, name); err != nil {
		return explain(err)
	}
	return nil
}

// verifyAsServer takes the steps that a crypto/tls client takes.
func (p *Policy) verifyAsServer(state tls.ConnectionState, name string) error {
	c, certs := p.client, state.PeerCertificates
	state.ServerName, state.VerifiedChains = name, nil
	if _, err := netip.ParseAddr(name); err == nil {
		state.ServerName = "" // TLS does not send an address as a name.
	}
	if !c.InsecureSkipVerify {
		opts := verifyOptions(c, certs)
		opts.Roots, opts.DNSName = c.RootCAs, name
		chains, err := certs[0].Verify(opts)
		if err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: certs, Err: err}
		}
		state.VerifiedChains = chains
	}
	return runVerifiers(c, state)
}

// runVerifiers runs the callbacks that may turn down a peer.
func runVerifiers(c *tls.Config, state tls.ConnectionState) error {
	if c.VerifyPeerCertificate != nil {
		var raw [][]byte
		for _, cert := range state.PeerCertificates {
			raw = append(raw, cert.Raw)
		}
		if err := c.VerifyPeerCertificate(raw, state.VerifiedChains); err != nil {
			return err
		}
	}
	if c.VerifyConnection != nil {
		return c.VerifyConnection(state)
	}
	return nil
}

// SameHolder reports whether two peers' certificates have the same subject, issuer
// and names, as one has after it has been renewed.
func SameHolder(a, b *tls.ConnectionState) bool {
	x, y := a.PeerCertificates[0], b.PeerCertificates[0]
	return bytes.Equal(x.RawSubject, y.RawSubject) && bytes.Equal(x.RawIssuer, y.RawIssuer) && bytes.Equal(altNames(x), altNames(y))
}

// altNames returns the encoded subjectAltName of a certificate, or nil.
func altNames(cert *x509.Certificate) []byte {
	for _, extension := range cert.Extensions {
		if extension.Id.Equal(asn1.ObjectIdentifier{2, 5, 29, 17}) {
			return extension.Value
		}
	}
	return nil
}
