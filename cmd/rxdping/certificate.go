package main

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// certificateFlags name the files with which both ends prove who they are.
type certificateFlags struct {
	cert, key, ca string
	serverName    string
}

func (f *certificateFlags) register(flags *pflag.FlagSet) {
	flags.Var(textValue(&f.cert, "FILE", "a PEM file, such as node.pem"), "cert", "prove the certificate in FILE by TLS, and encrypt; any intermediates follow it")
	flags.Var(textValue(&f.key, "FILE", "a PEM file, such as node.key"), "key", "the certificate's private key, unless that is in the --cert file")
	flags.Var(textValue(&f.ca, "FILE", "a PEM file, such as ca.pem"), "ca", "accept only peers with a certificate from an authority in FILE")
	flags.Var(textValue(&f.serverName, "NAME", "a name, such as node1.example"), "server-name", "expect NAME in a server's certificate, in place of the host as given")
}

func (f *certificateFlags) given() bool { return *f != certificateFlags{} }

// config reads the files. It returns nil if none was given.
func (f *certificateFlags) config(out *printer) (*tls.Config, error) {
	if !f.given() {
		return nil, nil
	}
	chain, err := parseFile(f.cert, parseCertificates)
	if err != nil {
		return nil, fmt.Errorf("--cert: %w", err)
	}
	authorities, err := parseFile(f.ca, parseCertificates)
	if err != nil {
		return nil, fmt.Errorf("--ca: %w", err)
	}
	keyFile := cmp.Or(f.key, f.cert)
	key, err := parseFile(keyFile, parsePrivateKey)
	if err != nil {
		return nil, fmt.Errorf("--key: %w", err)
	}
	warnIfShared(out, keyFile)
	var chainPEM []byte
	for _, cert := range chain {
		chainPEM = append(chainPEM, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	pair, err := tls.X509KeyPair(chainPEM, pem.EncodeToMemory(key))
	if err != nil {
		return nil, fmt.Errorf("--key: %s is not a usable key for the first certificate in %s: %w", keyFile, f.cert, err)
	}
	cfg := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool(), ServerName: f.serverName}
	for _, cert := range authorities {
		cfg.RootCAs.AddCert(cert)
	}
	return cfg, nil
}

// parsePEM returns the blocks of a file, and skips the text that openssl puts around them.
func parsePEM(lines []string) (blocks []*pem.Block, err error) {
	text := []byte(strings.Join(lines, "\n"))
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	switch begun := bytes.Count(text, []byte("-----BEGIN ")); {
	case begun == 0:
		return nil, errors.New("it is not in PEM format, which has a line that starts with -----BEGIN; openssl converts DER with -inform DER")
	case begun > len(blocks):
		return nil, errors.New("it has a PEM block that is damaged or cut short")
	}
	return blocks, nil
}

func parseCertificates(lines []string) (certs []*x509.Certificate, err error) {
	blocks, err := parsePEM(lines)
	if err != nil {
		return nil, err
	}
	for _, block := range blocks {
		if block.Type != "CERTIFICATE" && block.Type != "TRUSTED CERTIFICATE" {
			continue
		}
		cert, err := parseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", len(certs)+1, err)
		}
		certs = append(certs, cert)
	}
	if certs == nil {
		return nil, fmt.Errorf("it holds no certificate; its first block is %.40q", blocks[0].Type)
	}
	return certs, nil
}

// parseCertificate ignores the settings that "openssl x509 -trustout" appends.
func parseCertificate(der []byte) (*x509.Certificate, error) {
	var first asn1.RawValue
	if _, err := asn1.Unmarshal(der, &first); err != nil {
		return nil, err
	}
	return x509.ParseCertificate(first.FullBytes)
}

func parsePrivateKey(lines []string) (*pem.Block, error) {
	blocks, err := parsePEM(lines)
	if err != nil {
		return nil, err
	}
	for _, block := range blocks {
		switch {
		case block.Type == "ENCRYPTED PRIVATE KEY" || strings.Contains(block.Headers["Proc-Type"], "ENCRYPTED"):
			return nil, errors.New("it is protected by a passphrase; remove that with: openssl pkey -in FILE -out plain.key")
		case strings.HasSuffix(block.Type, "PRIVATE KEY"):
			return block, nil
		}
	}
	return nil, errors.New("it holds no private key")
}
