package stream

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

func TestPeerTLS(t *testing.T) {
	ca := testca.New("ours")
	r := rigOf(open(t, rxd.Config{TLS: ca.Config("client")}), open(t, rxd.Config{TLS: ca.Config("localhost")}))
	_, err := r.client.Dial(patient(t), r.addr())
	if _, ok := errors.AsType[x509.HostnameError](err); !ok {
		t.Errorf("a dial by an address that the certificate lacks gave %v", err)
	}

	_, port, _ := net.SplitHostPort(r.addr())
	client, err := r.client.Dial(patient(t), net.JoinHostPort("localhost", port))
	check(t, err)
	server, err := r.ln.Accept()
	check(t, err)
	transfer(t, client, server, randomBytes(1, 100_000))
	check(t, r.server.Endpoint().Disconnect(server.(*Conn).Peer()))
	if readError(client) == nil || readError(server) == nil {
		t.Error("a connection outlived Disconnect")
	}
	for want, c := range map[string]net.Conn{"localhost": client, "client": server} {
		if state, ok := PeerTLS(c); !ok || state.PeerCertificates[0].Subject.CommonName != want {
			t.Errorf("the peer that should be %q is %+v", want, state)
		}
	}

	plain, _ := newRig(t, rxd.Config{}).connect(t)
	if _, ok := PeerTLS(plain); ok {
		t.Error("a plain connection has a certificate")
	}
}

func TestDialKeepsItsOwnName(t *testing.T) {
	ca := testca.New("ours")
	r := rigOf(open(t, rxd.Config{TLS: ca.Config("client")}), open(t, rxd.Config{TLS: ca.Config("localhost")}))
	_, port, _ := net.SplitHostPort(r.addr())
	_, err := r.client.Dial(patient(t), net.JoinHostPort("localhost", port))
	check(t, err)
	_, err = r.client.Dial(patient(t), r.addr())
	if _, ok := errors.AsType[x509.HostnameError](err); !ok {
		t.Errorf("a dial by an address that the certificate lacks, after one by its name, gave %v", err)
	}
}

// Each change is made while a connection is open. The next dial must see it, and the open one must go on.
func TestNewConnectionSeesTheCurrentCertificates(t *testing.T) {
	ca := testca.New("ours")
	for _, change := range []string{"nothing", "server rotates", "client rotates", "server's config rotates", "server revokes", "client revokes"} {
		t.Run(change, func(t *testing.T) {
			var changed atomic.Bool
			now := func(what string) bool { return change == what && changed.Load() }
			certificate := func(rotated bool) *tls.Certificate {
				return new(ca.Issue(testca.Template(map[bool]string{false: "old", true: "new"}[rotated], "127.0.0.1")))
			}
			config := func(side string) *tls.Config {
				return &tls.Config{
					RootCAs:        ca.Pool(),
					GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate(now(side + " rotates")), nil },
					GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
						return certificate(now(side + " rotates")), nil
					},
					GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
						if now(side + "'s config rotates") {
							return ca.Config("new", "127.0.0.1"), nil
						}
						return nil, nil //nolint:nilnil // That keeps the Config.
					},
					VerifyConnection: func(tls.ConnectionState) error {
						if now(side + " revokes") {
							return errors.New("revoked")
						}
						return nil
					},
				}
			}
			r := rigOf(open(t, rxd.Config{TLS: config("client")}), open(t, rxd.Config{TLS: config("server")}))
			firstClient, firstServer := r.connect(t)
			changed.Store(true)
			defer transfer(t, firstClient, firstServer, randomBytes(1, 100))
			if strings.HasSuffix(change, "revokes") {
				if _, err := r.client.Dial(patient(t), r.addr()); err == nil {
					t.Error("a revoked certificate got a new connection")
				}
				return
			}
			client, server := r.connect(t)
			for shownBy, c := range map[string]*Conn{"server": client, "client": server} {
				state, _ := c.PeerTLS()
				if got := state.PeerCertificates[0].Subject.CommonName; (got == "new") != strings.HasPrefix(change, shownBy) {
					t.Errorf("the %s showed the %s certificate", shownBy, got)
				}
			}
			if shared := server.Peer() == firstServer.Peer(); shared != (change == "nothing") {
				t.Errorf("the connections share a session: %v", shared)
			}
		})
	}
}
