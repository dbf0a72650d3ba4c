// Package testca makes certificates for tests and benchmarks.
//
// Its keys are Ed25519 and come from names, so that separate processes agree on
// an authority and a handshake has the same size in every run. They protect nothing.
package testca

import (
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"net"
	"time"
)

// An Authority signs certificates.
type Authority struct {
	Root *x509.Certificate // what its peers must trust
	own  tls.Certificate   // The chain leaves Root out.
}

// New returns the root authority with this name.
func New(name string) *Authority {
	t := authorityTemplate(name)
	a := &Authority{own: tls.Certificate{Leaf: t, PrivateKey: keyFor(name)}}
	a.Root = a.Issue(t).Leaf
	a.own.Leaf = a.Root
	return a
}

// Intermediate returns an authority that a vouches for.
func (a *Authority) Intermediate(name string) *Authority {
	return &Authority{Root: a.Root, own: a.Issue(authorityTemplate(name))}
}

// Pool returns a pool with only the Root.
func (a *Authority) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(a.Root)
	return pool
}

// Template describes a certificate that serves both roles, for hosts that are
// names or addresses. Its common name is the first of them.
func Template(hosts ...string) *x509.Certificate {
	t := template(hosts[0])
	t.KeyUsage = x509.KeyUsageDigitalSignature
	t.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			t.IPAddresses = append(t.IPAddresses, ip)
		} else {
			t.DNSNames = append(t.DNSNames, host)
		}
	}
	return t
}

// Issue signs a template, and returns it with its key and its chain.
func (a *Authority) Issue(t *x509.Certificate) tls.Certificate {
	key := keyFor(t.Subject.CommonName)
	der, err := x509.CreateCertificate(nil, t, a.own.Leaf, key.Public(), a.own.PrivateKey) // Ed25519 needs no randomness.
	if err != nil {
		panic(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		panic(err)
	}
	return tls.Certificate{Certificate: append([][]byte{der}, a.own.Certificate...), PrivateKey: key, Leaf: leaf}
}

// Config returns settings that show a certificate for the hosts, and trust the Root.
func (a *Authority) Config(hosts ...string) *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{a.Issue(Template(hosts...))}, RootCAs: a.Pool()}
}

// Group returns settings with which any number of endpoints accept each other, at any addresses.
func Group() *tls.Config {
	cfg := New("group authority").Config("member.test")
	cfg.ServerName = "member.test"
	return cfg
}

func keyFor(name string) ed25519.PrivateKey {
	seed := sha256.Sum256([]byte(name))
	return ed25519.NewKeyFromSeed(seed[:])
}

func template(name string) *x509.Certificate {
	return &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name},
		NotBefore: time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC), NotAfter: time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC),
	}
}

func authorityTemplate(name string) *x509.Certificate {
	t := template(name)
	t.IsCA, t.BasicConstraintsValid, t.KeyUsage = true, true, x509.KeyUsageCertSign
	return t
}
