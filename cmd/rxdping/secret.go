package main

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/rxd"
)

const secretDigits = 2 * rxd.SecretLen

func keygenCommand(out *printer) *cobra.Command {
	cmd := &cobra.Command{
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
	return cmd
}

// readSecrets returns the secrets in the files, in order.
func readSecrets(out *printer, paths []string) (all [][]byte, err error) {
	for _, path := range paths {
		secrets, err := parseFile(path, parseSecrets)
		if err != nil {
			return nil, fmt.Errorf("--secret-file: %w; \"rxdping keygen\" prints a secret, as %d hexadecimal digits", err, secretDigits)
		}
		warnIfShared(out, path)
		all = append(all, secrets...)
	}
	return all, nil
}

// parseSecrets reads secrets in hexadecimal, each ending a line. Spaces, line
// wraps and comments after # do not count. Its errors never quote the file.
func parseSecrets(lines []string) (secrets [][]byte, err error) {
	var digits []byte
	for i, line := range lines {
		line, _, _ = strings.Cut(line, "#")
		for _, r := range line {
			switch {
			case r <= unicode.MaxASCII && unicode.Is(unicode.ASCII_Hex_Digit, r):
				digits = append(digits, byte(r))
			case !unicode.IsSpace(r):
				return nil, fmt.Errorf("line %d has a character that is not a hexadecimal digit", i+1)
			}
		}
		if len(digits) > secretDigits {
			return nil, fmt.Errorf("the secret that ends on line %d has %d digits", i+1, len(digits))
		} else if len(digits) == secretDigits {
			secret, _ := hex.AppendDecode(nil, digits) // they have been checked
			if [rxd.SecretLen]byte(secret) == [rxd.SecretLen]byte{} {
				return nil, fmt.Errorf("the secret that ends on line %d is all zeros, which anyone can guess", i+1)
			}
			secrets, digits = append(secrets, secret), nil
		}
	}
	switch {
	case len(digits) > 0:
		return nil, fmt.Errorf("a secret has only %d digits", len(digits))
	case len(secrets) == 0:
		return nil, errors.New("it holds no secret")
	}
	return secrets, nil
}
