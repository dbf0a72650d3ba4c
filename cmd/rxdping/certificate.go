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
	"io"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// maxPEMFile is several times the size of a system's bundle of authorities.
const maxPEMFile = 4 << 20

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

func (f *certificateFlags) check() error {
	switch {
	case !f.given():
	case f.cert == "":
		return errors.New("--key, --ca and --server-name need --cert: both ends prove a certificate")
	case f.ca == "":
		return errors.New("--cert needs --ca, the authority by which to check the other end")
	}
	return nil
}

// config reads the files. It returns nil if none was given.
func (f *certificateFlags) config(out *printer) (*tls.Config, error) {
	if !f.given() {
		return nil, nil
	}
	chain, err := readCertificates(f.cert)
	if err != nil {
		return nil, fmt.Errorf("--cert: %w", err)
	}
	authorities, err := readCertificates(f.ca)
	if err != nil {
		return nil, fmt.Errorf("--ca: %w", err)
	}
	keyFile := cmp.Or(f.key, f.cert)
	key, err := readPrivateKey(out, keyFile)
	if err != nil {
		return nil, fmt.Errorf("--key: %w", err)
	}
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

// readPEM returns the blocks of a file, and skips the text that openssl puts around them.
func readPEM(f *os.File) (blocks []*pem.Block, err error) {
	b, err := io.ReadAll(io.LimitReader(f, maxPEMFile+1))
	if err != nil {
		return nil, err
	}
	if len(b) > maxPEMFile {
		return nil, fmt.Errorf("%s is too long to be a PEM file", f.Name())
	}
	text := []byte(strings.Join(textLines(b), "\n"))
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	switch begun := bytes.Count(text, []byte("-----BEGIN ")); {
	case begun == 0:
		return nil, fmt.Errorf("%s is not in PEM format, which has a line that starts with -----BEGIN; openssl converts DER with -inform DER", f.Name())
	case begun > len(blocks):
		return nil, fmt.Errorf("%s has a PEM block that is damaged or cut short", f.Name())
	}
	return blocks, nil
}

func readCertificates(path string) (certs []*x509.Certificate, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	blocks, err := readPEM(f)
	if err != nil {
		return nil, err
	}
	for _, block := range blocks {
		if block.Type != "CERTIFICATE" && block.Type != "TRUSTED CERTIFICATE" {
			continue
		}
		cert, err := parseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: certificate %d: %w", path, len(certs)+1, err)
		}
		certs = append(certs, cert)
	}
	if certs == nil {
		return nil, fmt.Errorf("%s holds no certificate; its first block is %.40q", path, blocks[0].Type)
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

func readPrivateKey(out *printer, path string) (*pem.Block, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	blocks, err := readPEM(f)
	if err != nil {
		return nil, err
	}
	for _, block := range blocks {
		switch {
		case block.Type == "ENCRYPTED PRIVATE KEY" || strings.Contains(block.Headers["Proc-Type"], "ENCRYPTED"):
			return nil, fmt.Errorf("%s is protected by a passphrase; remove that with: openssl pkey -in %[1]s -out plain.key", path)
		case strings.HasSuffix(block.Type, "PRIVATE KEY"):
			warnIfShared(out, f)
			return block, nil
		}
	}
	return nil, fmt.Errorf("%s holds no private key", path)
}

// hostName returns the name in a host argument that has been checked, or "" if it has an address.
func hostName(arg string) string {
	host, _, _ := splitAddress(arg)
	if _, err := netip.ParseAddr(host); err == nil {
		return ""
	}
	return host
}
