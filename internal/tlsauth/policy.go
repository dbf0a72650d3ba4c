// Package tlsauth runs crypto/tls for rxd. It turns a service's tls.Config into
// one under which both sides prove a certificate, and drives a handshake over
// bytes that its caller carries. It opens no socket.
package tlsauth

import (
	"cmp"
	"crypto/fips140"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
)

// A Policy says which certificates an endpoint shows and accepts.
type Policy struct {
	client *tls.Config
	server *tls.Config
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
	// The server's settings are made for each peer, so that a Config which can
	// only dial is not refused here.
	server := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		return serverConfig(cfg, hello)
	}}
	server.EncryptedClientHelloKeys, server.GetEncryptedClientHelloKeys = cfg.EncryptedClientHelloKeys, cfg.GetEncryptedClientHelloKeys
	server.SessionTicketsDisabled = true
	return &Policy{client: clientConfig(cfg), server: server}, nil
}

// Name returns what a peer's certificate must be valid for: the Config's
// ServerName, or else the name that was resolved, or else the address.
func (p *Policy) Name(resolved string, addr netip.Addr) string {
	return cmp.Or(p.client.ServerName, resolved, addr.WithZone("").String())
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
		for i := range c.Certificates {
			if request.SupportsCertificate(&c.Certificates[i]) == nil {
				return &c.Certificates[i], nil
			}
		}
		return &c.Certificates[0], nil
	}
	return c
}

var errNoAuthority = errors.New("Config.TLS has no ClientCAs or RootCAs by which to check a peer that opens a session")

func serverConfig(cfg *tls.Config, hello *tls.ClientHelloInfo) (*tls.Config, error) {
	if cfg.GetConfigForClient != nil {
		chosen, err := cfg.GetConfigForClient(hello)
		if err != nil {
			return nil, err
		}
		cfg = cmp.Or(chosen, cfg)
	}
	c := commonConfig(cfg)
	asksForAny := c.ClientAuth == tls.RequestClientCert || c.ClientAuth == tls.RequireAnyClientCert
	asksForChain := c.ClientAuth >= tls.VerifyClientCertIfGiven
	switch {
	case hasVerifier(c) && asksForAny:
		c.ClientAuth = tls.RequireAnyClientCert
	case c.ClientCAs != nil || asksForChain:
		c.ClientAuth = tls.RequireAndVerifyClientCert
	case hasVerifier(c) && c.InsecureSkipVerify:
		c.ClientAuth = tls.RequireAnyClientCert
	default:
		// The system's authorities would let in anyone who owns a domain.
		return nil, errNoAuthority
	}
	return c, nil
}

// CheckAsDialled reports whether a peer's certificate would have passed had we
// dialled it by this name. It runs the Config's callbacks, and so may block.
func (p *Policy) CheckAsDialled(state tls.ConnectionState, name string) *Failure {
	if err := p.verifyAsServer(state, name); err != nil {
		failure := explain(err)
		failure.Text += ", and this endpoint has inserted its address"
		return failure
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
		opts := x509.VerifyOptions{Roots: c.RootCAs, DNSName: name, Intermediates: x509.NewCertPool()}
		if c.Time != nil {
			opts.CurrentTime = c.Time()
		}
		for _, cert := range certs[1:] {
			opts.Intermediates.AddCert(cert)
		}
		chains, err := certs[0].Verify(opts)
		if err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: certs, Err: err}
		}
		state.VerifiedChains = chains
	}
	if c.VerifyPeerCertificate != nil {
		var raw [][]byte
		for _, cert := range certs {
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
