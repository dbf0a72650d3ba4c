package main

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/asn1"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/rxd"
)

// readCertificates sets the files of --cert, --key and --ca in cfg, if they were given.
func (f *endpointFlags) readCertificates(cfg *rxd.Config) error {
	if !f.certified() {
		return nil
	}
	keyFile := cmp.Or(f.key, f.cert)
	chain, certErr := readPEM("--cert", f.cert, "CERTIFICATE")
	authorities, caErr := readPEM("--ca", f.ca, "CERTIFICATE")
	key, keyErr := readPEM("--key", keyFile, "PRIVATE KEY")
	if err := cmp.Or(certErr, caErr, keyErr); err != nil {
		return err
	}
	warnIfShared(f.out, keyFile)
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return fmt.Errorf("--key: %s is not a usable key for the first certificate in %s: %w", keyFile, f.cert, err)
	}
	cfg.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool(), ServerName: f.serverName}
	cfg.TLS.RootCAs.AppendCertsFromPEM(authorities)
	return nil
}

func readPEM(flag, path, kind string) ([]byte, error) {
	blocks, err := parseFile(path, func(lines []string) ([]byte, error) { return parsePEM(lines, kind) })
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return blocks, nil
}

// parsePEM checks the blocks of one kind, and returns them without the text that openssl puts around them.
func parsePEM(lines []string, kind string) (blocks []byte, err error) {
	text, types := []byte(strings.Join(lines, "\n")), []string{}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		types = append(types, block.Type)
		switch {
		case !strings.HasSuffix(block.Type, kind):
			continue
		case strings.Contains(block.Type+block.Headers["Proc-Type"], "ENCRYPTED"):
			return nil, errors.New("it is protected by a passphrase; remove that with: openssl pkey -in FILE -out plain.key")
		case kind == "CERTIFICATE":
			var cert asn1.RawValue // This leaves out the settings that "openssl x509 -trustout" appends.
			_, notDER := asn1.Unmarshal(block.Bytes, &cert)
			if _, err := x509.ParseCertificate(cert.FullBytes); err != nil {
				return nil, fmt.Errorf("the certificate in block %d: %w", len(types), cmp.Or(notDER, err))
			}
			block = &pem.Block{Type: kind, Bytes: cert.FullBytes}
		}
		blocks = append(blocks, pem.EncodeToMemory(block)...)
	}
	switch begun := bytes.Count(text, []byte("-----BEGIN ")); {
	case begun == 0:
		return nil, errors.New("it is not in PEM format, which has a line that starts with -----BEGIN; openssl converts DER with -inform DER")
	case begun > len(types):
		return nil, errors.New("it has a PEM block that is damaged or cut short")
	case blocks == nil:
		return nil, fmt.Errorf("it holds no %s; its first block is %.40q", strings.ToLower(kind), types[0])
	}
	return blocks, nil
}

const secretDigits = 2 * rxd.SecretLen

func keygenCommand(out *printer) *cobra.Command {
	return &cobra.Command{
		Use:     "keygen",
		Short:   "Print a new secret for --secret-file",
		Example: "  rxdping keygen > secret",
		Args:    takes(0, 0, "no arguments"),
		RunE: func(*cobra.Command, []string) error {
			if file, ok := out.stdout.(*os.File); ok {
				if err := makePrivate(file); err != nil {
					return err
				}
			}
			secret := make([]byte, rxd.SecretLen)
			rand.Read(secret)
			out.sum.Secret = hex.EncodeToString(secret)
			out.printf("%s\n", out.sum.Secret)
			return nil
		},
	}
}

// readSecrets sets the secrets of the files in cfg, in order.
func (f *endpointFlags) readSecrets(cfg *rxd.Config) error {
	var all [][]byte
	for _, path := range f.secretFiles {
		secrets, err := parseFile(path, parseSecrets)
		if err != nil {
			return fmt.Errorf("--secret-file: %w; \"rxdping keygen\" prints a secret, as %d hexadecimal digits", err, secretDigits)
		}
		warnIfShared(f.out, path)
		all = append(all, secrets...)
		cfg.Secret, cfg.OtherSecrets = all[0], all[1:]
	}
	return nil
}

// parseSecrets reads secrets in hexadecimal, each ending a line. Spaces, line
// wraps and comments after # do not count. Its errors never quote the file.
func parseSecrets(lines []string) (secrets [][]byte, err error) {
	digits := ""
	for i, line := range lines {
		line, _, _ = strings.Cut(line, "#")
		digits += strings.Join(strings.Fields(line), "")
		switch secret, err := hex.DecodeString(digits); {
		case errors.As(err, new(hex.InvalidByteError)):
			return nil, fmt.Errorf("line %d has a character that is not a hexadecimal digit", i+1)
		case len(digits) > secretDigits:
			return nil, fmt.Errorf("the secret that ends on line %d has %d digits", i+1, len(digits))
		case digits == strings.Repeat("0", secretDigits):
			return nil, fmt.Errorf("the secret that ends on line %d is all zeros, which anyone can guess", i+1)
		case len(digits) == secretDigits:
			secrets, digits = append(secrets, secret), ""
		}
	}
	switch {
	case digits != "":
		return nil, fmt.Errorf("a secret has only %d digits", len(digits))
	case len(secrets) == 0:
		return nil, errors.New("it holds no secret")
	}
	return secrets, nil
}
