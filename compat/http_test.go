package compat

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/udpfab/udpfab/stream"
)

func TestHTTP(t *testing.T) {
	for _, c := range []struct {
		name, proto string
		tls, http2  bool
	}{
		{"plain", "HTTP/1.1", false, false},
		{"TLS", "HTTP/1.1", true, false},
		{"HTTP2", "HTTP/2.0", true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			onEachNetwork(t, func(t *testing.T, transport *stream.Transport, ln net.Listener) {
				site := &site{started: make(chan struct{}), canceled: make(chan struct{})}
				server := &httptest.Server{Listener: ln, EnableHTTP2: c.http2, Config: &http.Server{Handler: site}}
				if c.tls {
					server.StartTLS()
					// The test certificate does not list the host's address.
					server.Client().Transport.(*http.Transport).TLSClientConfig.ServerName = server.Certificate().DNSNames[0]
				} else {
					server.Start()
				}
				defer server.Close()
				client := server.Client()
				client.Transport.(*http.Transport).DialContext = func(ctx context.Context, _, addr string) (net.Conn, error) {
					return transport.Dial(ctx, addr)
				}
				checkEchoes(t, client, server.URL, c.proto, c.tls)
				checkCancellation(t, client, server.URL, site)
			})
		})
	}
}

// A site echoes each request's body, but for /wait, which waits to be cancelled.
type site struct{ started, canceled chan struct{} }

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/wait" {
		close(s.started)
		<-r.Context().Done()
		close(s.canceled)
		return
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	_, _ = w.Write(body) // the client notices what is missing
}

// checkEchoes posts bodies from nothing to 1 MiB, from several goroutines. Some
// of the requests close their connection, so that the reply races with Close.
func checkEchoes(t *testing.T, client *http.Client, url, proto string, tls bool) {
	ctx := patient(t)
	var wg sync.WaitGroup
	for caller := range byte(6) {
		wg.Go(func() {
			for i, size := range []int{0, 1, 5000, 100 << 10, 1 << 20} {
				body := make([]byte, size)
				_, _ = rand.NewChaCha8([32]byte{caller}).Read(body)
				request, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
				request.Close = (int(caller)+i)%3 == 0
				response, err := client.Do(request)
				if err != nil {
					t.Error(err)
					return
				}
				got, err := io.ReadAll(response.Body)
				_ = response.Body.Close()
				if err != nil || !bytes.Equal(got, body) {
					t.Errorf("got %d bytes and %v, want the %d that were posted", len(got), err, size)
				}
				if response.Proto != proto || (response.TLS != nil) != tls {
					t.Errorf("got %s with TLS %v, want %s with TLS %v", response.Proto, response.TLS != nil, proto, tls)
				}
			}
		})
	}
	wg.Wait()
}

func checkCancellation(t *testing.T, client *http.Client, url string, s *site) {
	limit := patient(t)
	ctx, cancel := context.WithCancel(limit)
	go func() {
		<-s.started
		cancel()
	}()
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url+"/wait", nil)
	if _, err := client.Do(request); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v, want the cancellation", err)
	}
	select {
	case <-s.canceled:
	case <-limit.Done():
		t.Fatal("the handler was never cancelled")
	}
}
