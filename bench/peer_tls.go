package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
)

// serverTLS returns the settings of a server with a new, self-signed certificate.
func serverTLS() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	cert, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: private}},
		NextProtos:   []string{"bench"},
	}, err
}

// clientTLS verifies nothing: the server is our own process, on a network that nobody else is on.
func clientTLS() *tls.Config {
	return &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"bench"}}
}

// listenTCP uses the job's congestion control, and TLS if the job is sealed.
func (j job) listenTCP(addr string) (net.Listener, error) {
	l, err := (&net.ListenConfig{Control: congestionControl(j.Variant)}).Listen(background, "tcp", addr)
	if err != nil || !j.Sealed {
		return l, err
	}
	cfg, err := serverTLS()
	return tls.NewListener(l, cfg), err
}

// dialTCP is the other end of listenTCP.
func (j job) dialTCP(addr string) (net.Conn, error) {
	conn, err := (&net.Dialer{Control: congestionControl(j.Variant)}).Dial("tcp", addr)
	if err != nil || !j.Sealed {
		return conn, err
	}
	return tls.Client(conn, clientTLS()), nil
}
