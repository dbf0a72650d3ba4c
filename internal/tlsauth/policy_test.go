package tlsauth

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/testca"
)

var private, public = testca.New("private"), testca.New("public")

// TestMain makes the public authority the system's only one.
func TestMain(m *testing.M) {
	if err := os.Setenv("GODEBUG", "x509usefallbackroots=1"); err != nil {
		panic(err)
	}
	x509.SetFallbackRoots(public.Pool())
	m.Run()
}

var anywhere = netip.MustParseAddrPort("192.0.2.1:1")

func policyOf(t *testing.T, cfg *tls.Config) *Policy {
	t.Helper()
	p, err := NewPolicy(cfg)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// shake runs a handshake until the server has the request, and returns the first failure.
func shake(t *testing.T, client, server *Policy, name string) *Failure {
	t.Helper()
	return finish(t, client.Dial(anywhere, anywhere, name, nil, []byte{}), server.Accept(anywhere, anywhere))
}

func finish(t *testing.T, sides ...*Handshake) *Failure {
	t.Cleanup(sides[0].Close)
	t.Cleanup(sides[1].Close)
	var progress Progress
	for turn := 0; !progress.Done; turn++ {
		progress = sides[turn%2].Step(progress.Output)
	}
	return progress.Failure
}

func TestOlderVersionsAreRefused(t *testing.T) {
	lax := private.Config("member")
	lax.MinVersion = tls.VersionTLS10
	old := private.Config("member")
	old.MaxVersion, old.ClientCAs, old.ClientAuth = tls.VersionTLS12, old.RootCAs, tls.RequireAndVerifyClientCert
	old.ServerName = "member"
	ours := policyOf(t, lax)
	oldClient := func() *Handshake { return (&Policy{client: old}).Dial(anywhere, anywhere, "member", nil, []byte{}) }
	oldServer := func() *Handshake {
		h := ours.Accept(anywhere, anywhere)
		h.conn = tls.Server(&h.pipe, old)
		return h
	}
	for role, failure := range map[string]*Failure{
		"server": finish(t, oldClient(), ours.Accept(anywhere, anywhere)),
		"client": finish(t, ours.Dial(anywhere, anywhere, "member", nil, []byte{}), oldServer()),
	} {
		if failure == nil || !strings.Contains(failure.Text, "version") {
			t.Errorf("as the %s, a peer with TLS 1.2 gave %v", role, failure)
		}
	}
	if failure := finish(t, oldClient(), oldServer()); failure != nil {
		t.Errorf("two such peers fail too: %v", failure)
	}
}

func TestSystemAuthoritiesAdmitClientsOnlyAsClientCAs(t *testing.T) {
	both := public.Pool()
	both.AddCert(private.Root)
	for name, c := range map[string]struct {
		roots, clientCAs *x509.CertPool
		auth             tls.ClientAuthType
		issuer           *testca.Authority
		refusal          string
	}{
		"a member":             {roots: both, issuer: private},
		"a stranger":           {roots: both, issuer: public, refusal: "set ClientCAs"},
		"a stranger's chain":   {roots: both, issuer: public.Intermediate("reseller"), refusal: "set ClientCAs"},
		"a stranger, no pools": {auth: tls.RequireAndVerifyClientCert, issuer: public, refusal: "no ClientCAs"},
		"a stranger, invited":  {clientCAs: both, issuer: public},
	} {
		server, client := private.Config("server"), c.issuer.Config("client")
		server.RootCAs, server.ClientCAs, server.ClientAuth, client.RootCAs = c.roots, c.clientCAs, c.auth, both
		failure := shake(t, policyOf(t, client), policyOf(t, server), "server")
		if (failure == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(failure), c.refusal) {
			t.Errorf("%s: got %v, want %q", name, failure, c.refusal)
		}
	}
}

func TestGetCertificateComesFirst(t *testing.T) {
	next := private.Issue(testca.Template("next", "192.0.2.1"))
	for want, cert := range map[string]*tls.Certificate{"next": &next, "first": nil} {
		server := private.Config("first", "192.0.2.1")
		server.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cert, nil }
		client, shown := private.Config("client"), ""
		client.VerifyConnection = func(state tls.ConnectionState) error {
			shown = state.PeerCertificates[0].Subject.CommonName
			return nil
		}
		if failure := shake(t, policyOf(t, client), policyOf(t, server), "192.0.2.1"); failure != nil || shown != want {
			t.Errorf("a dial of an address was shown %q, not %q: %v", shown, want, failure)
		}
	}
}
