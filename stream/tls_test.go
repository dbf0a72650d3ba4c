package stream

import (
	"crypto/x509"
	"errors"
	"net"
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
