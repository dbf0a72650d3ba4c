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
)

// certificateFlags name the files with which both ends prove who they are.
type certificateFlags struct {
	cert, key, ca string
	serverName    string
}

func (f *certificateFlags) certified() bool { return *f != certificateFlags{} }

// tlsConfig reads the files. It returns nil if none was given.
func (f *certificateFlags) tlsConfig(out *printer) (*tls.Config, error) {
	if !f.certified() {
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
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, fmt.Errorf("--key: %s is not a usable key for the first certificate in %s: %w", keyFile, f.cert, err)
	}
	cfg := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool(), ServerName: f.serverName}
	cfg.RootCAs.AppendCertsFromPEM(authorities)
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

// parseCertificates checks the certificates of a file, and returns them alone as PEM.
func parseCertificates(lines []string) (certs []byte, err error) {
	blocks, err := parsePEM(lines)
	if err != nil {
		return nil, err
	}
	for i, block := range blocks {
		if block.Type != "CERTIFICATE" && block.Type != "TRUSTED CERTIFICATE" {
			continue
		}
		var cert asn1.RawValue // This leaves out the settings that "openssl x509 -trustout" appends.
		_, err := asn1.Unmarshal(block.Bytes, &cert)
		if err == nil {
			_, err = x509.ParseCertificate(cert.FullBytes)
		}
		if err != nil {
			return nil, fmt.Errorf("the certificate in block %d: %w", i+1, err)
		}
		certs = append(certs, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.FullBytes})...)
	}
	if certs == nil {
		return nil, fmt.Errorf("it holds no certificate; its first block is %.40q", blocks[0].Type)
	}
	return certs, nil
}

func parsePrivateKey(lines []string) ([]byte, error) {
	blocks, err := parsePEM(lines)
	if err != nil {
		return nil, err
	}
	for _, block := range blocks {
		switch {
		case block.Type == "ENCRYPTED PRIVATE KEY" || strings.Contains(block.Headers["Proc-Type"], "ENCRYPTED"):
			return nil, errors.New("it is protected by a passphrase; remove that with: openssl pkey -in FILE -out plain.key")
		case strings.HasSuffix(block.Type, "PRIVATE KEY"):
			return pem.EncodeToMemory(block), nil
		}
	}
	return nil, errors.New("it holds no private key")
}
