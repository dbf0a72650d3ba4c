package rpc

import (
	"context"
	"crypto/tls"
	"sync/atomic"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

func whoAmI(_ context.Context, r *Request) ([]byte, error) {
	if r.TLS == nil {
		return []byte("nobody"), nil
	}
	return []byte(r.TLS.PeerCertificates[0].Subject.CommonName), nil
}

func (c *client) wantToBe(name string) {
	c.t.Helper()
	reply, err := c.Call(c.ctx, c.server, "who", nil, nil)
	rxdtest.Must(c.t, err)
	rxdtest.Same(c.t, reply, []byte(name))
}

func TestHandlerKnowsItsCaller(t *testing.T) {
	ca := testca.New("ours")
	server := openNode(t, rxd.Config{TLS: ca.Config("127.0.0.1")})
	server.Handle("who", whoAmI)
	clientOf(t, openNode(t, rxd.Config{TLS: ca.Config("alice")}), server.ep).wantToBe("alice")

	// An inserted handle stays the same when its peer's certificate changes.
	var current atomic.Pointer[tls.Certificate]
	cfg := &tls.Config{
		RootCAs:              ca.Pool(),
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current.Load(), nil },
	}
	bob := clientOf(t, openNode(t, rxd.Config{TLS: cfg}), server.ep)
	rxdtest.Handle(t, server.ep, bob.ep)
	current.Store(new(ca.Issue(testca.Template("bob", "127.0.0.1"))))
	bob.wantToBe("bob")
	// The certificate changes first, since a frame that the node has yet to
	// send may open the next session at once.
	current.Store(new(ca.Issue(testca.Template("robert", "127.0.0.1"))))
	rxdtest.Must(t, bob.ep.Disconnect(bob.server))
	bob.wantToBe("robert")

	// A call that outlasts its session keeps that session's certificate.
	requests := make(chan *Request, 1)
	server.Handle("who, later", func(ctx context.Context, r *Request) ([]byte, error) {
		requests <- r
		<-ctx.Done()
		return nil, nil
	})
	result := bob.begin(bob.ctx, "who, later", nil)
	request := await(t, "the call", requests)
	rxdtest.Must(t, server.ep.Disconnect(request.Peer))
	wantMayHaveRun(t, <-result, rxd.ErrUnreachable)
	if name, _ := whoAmI(t.Context(), request); string(name) != "robert" {
		t.Errorf("after a disconnect the caller is %s", name)
	}

	plain := openServer(t)
	plain.Handle("who", whoAmI)
	openClient(t, plain).wantToBe("nobody")
}
