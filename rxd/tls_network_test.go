package rxd_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

func openWithTLS(t *testing.T, cfg *tls.Config) *rxd.Endpoint {
	return rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort, TLS: cfg})
}

func sendEmpty(ctx context.Context, from, to *rxd.Endpoint) error {
	peer, err := from.AV().Insert(to.LocalAddr())
	if err == nil {
		_, err = from.Do(ctx, rxd.Op{Kind: rxd.OpSend, Peer: peer})
	}
	return err
}

func TestTLSExpectsTheNameResolved(t *testing.T) {
	client, server := openWithTLS(t, authority.Config("client")), openWithTLS(t, authority.Config("localhost"))
	if err := sendEmpty(t.Context(), client, server); !strings.Contains(fmt.Sprint(err), "for 127.0.0.1") {
		t.Errorf("by address: %v", err)
	}
	peer, err := client.AV().Resolve(t.Context(), fmt.Sprint("localhost:", server.LocalAddr().Port()))
	if err == nil {
		_, err = client.Do(t.Context(), rxd.Op{Kind: rxd.OpSend, Peer: peer})
	}
	if err != nil {
		t.Errorf("by name: %v", err)
	}
}

func TestSlowTLSCallbackHoldsUpNoOtherPeer(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	cfg := authority.Config("127.0.0.1")
	cfg.VerifyConnection = func(state tls.ConnectionState) error {
		if state.PeerCertificates[0].Subject.CommonName == "slow" {
			close(entered)
			<-release
		}
		return nil
	}
	server, slow := openWithTLS(t, cfg), openWithTLS(t, authority.Config("slow"))
	result := make(chan error)
	go func() { result <- sendEmpty(t.Context(), slow, server) }()
	<-entered
	if err := sendEmpty(t.Context(), openWithTLS(t, authority.Config("quick")), server); err != nil {
		t.Error(err)
	}
	close(release)
	if err := <-result; err != nil {
		t.Error(err)
	}
}

func TestStuckTLSCallbackIsNamedAndCancelled(t *testing.T) {
	cancelled := make(chan struct{})
	cfg := authority.Config("client")
	cfg.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		<-request.Context().Done()
		close(cancelled)
		return nil, request.Context().Err()
	}
	client := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort, TLS: cfg, PeerTimeout: time.Second})
	err := sendEmpty(t.Context(), client, openWithTLS(t, authority.Config("127.0.0.1")))
	if !strings.Contains(fmt.Sprint(err), "a callback of Config.TLS has not returned") {
		t.Fatal(err)
	}
	<-cancelled
}

// Both the certificates and their authority change, while old sessions work and new ones open.
func TestTLSRotatesUnderLoad(t *testing.T) {
	const generations = 6
	roots := authority.Pool()
	var certs []tls.Certificate
	for i := range generations {
		issuer := testca.New(fmt.Sprint("authority ", i/2))
		roots.AddCert(issuer.Root)
		certs = append(certs, issuer.Issue(testca.Template(fmt.Sprint("generation-", i), "127.0.0.1")))
	}
	var current atomic.Int32
	cfg := &tls.Config{
		RootCAs:              roots,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &certs[current.Load()], nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certs[current.Load()], nil },
	}
	server := openWithTLS(t, cfg)
	region, err := server.Register(make([]byte, 8), rxd.RemoteRead|rxd.RemoteWrite)
	if err != nil {
		t.Fatal(err)
	}
	add := func(client *rxd.Endpoint, peer av.Addr, n uint64) uint64 {
		entry, err := client.Do(t.Context(), rxd.Op{
			Kind: rxd.OpFetch, Peer: peer, Key: region.Key(), Datatype: rxd.Uint64, AtomicOp: rxd.AtomicSum, Operand: n,
		})
		if err != nil {
			t.Error(err)
		}
		return entry.Data
	}

	var load sync.WaitGroup
	var added atomic.Uint64
	var stop atomic.Bool
	var client *rxd.Endpoint
	var peer av.Addr
	for i := range generations {
		current.Store(int32(i))
		client = openWithTLS(t, cfg)
		peer, _ = client.AV().Insert(server.LocalAddr())
		add(client, peer, 0)
		if got := commonName(client, peer); got != fmt.Sprint("generation-", i) {
			t.Errorf("after rotation %d the server is %q", i, got)
		}
		client, peer := client, peer
		load.Go(func() {
			for !stop.Load() && !t.Failed() {
				add(client, peer, 1)
				added.Add(1)
			}
		})
		for target := added.Load() + 200; added.Load() < target && !t.Failed(); {
			time.Sleep(time.Millisecond)
		}
	}
	stop.Store(true)
	load.Wait()
	if got := add(client, peer, 0); got != added.Load() {
		t.Errorf("%d additions succeeded, and the sum is %d", added.Load(), got)
	}
}
