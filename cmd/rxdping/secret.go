package main

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"

	"github.com/udpfab/udpfab/rxd"
)

const (
	maxSecretFile = 64 << 10
	secretDigits  = 2 * rxd.SecretLen
	byteOrderMark = '\ufeff'
)

func keygenCommand(out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "keygen",
		Short:   "Print a new secret for --secret-file",
		Example: "  (umask 077; rxdping keygen > secret)",
		Args:    takes(0, 0, "no arguments"),
		Run: func(*cobra.Command, []string) {
			secret := make([]byte, rxd.SecretLen)
			rand.Read(secret)
			out.printf("%x\n", secret)
			out.summary(summaryJSON{Secret: hex.EncodeToString(secret)}, nil)
		},
	}
	out.register(cmd.Flags())
	return cmd
}

// readSecrets returns the secrets in the files, in order.
func readSecrets(out *printer, paths []string) (all [][]byte, err error) {
	for _, path := range paths {
		secrets, err := readSecretFile(out, path)
		if err != nil {
			return nil, fmt.Errorf("--secret-file: %w", err)
		}
		all = append(all, secrets...)
	}
	return all, nil
}

func readSecretFile(out *printer, path string) ([][]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	b, err := io.ReadAll(io.LimitReader(f, maxSecretFile+1))
	if err != nil {
		return nil, err
	}
	secrets, err := parseSecrets(b)
	if err != nil {
		return nil, fmt.Errorf("%s: %w; \"rxdping keygen\" prints a secret, as %d hexadecimal digits", path, err, secretDigits)
	}
	warnIfShared(out, f)
	return secrets, nil
}

func warnIfShared(out *printer, f *os.File) {
	const groupAndOthers fs.FileMode = 0o044
	// Windows reports the same permission bits for every file.
	if info, err := f.Stat(); err == nil && runtime.GOOS != "windows" && info.Mode().IsRegular() && info.Mode()&groupAndOthers != 0 {
		out.warnf("other users can read %s; run: chmod 600 %[1]s", f.Name())
	}
}

// parseSecrets reads secrets in hexadecimal, each ending a line. Spaces, line
// wraps and comments after # do not count. Its errors never quote the file.
func parseSecrets(file []byte) (secrets [][]byte, err error) {
	if len(file) > maxSecretFile {
		return nil, errors.New("it is too long to be a secret")
	}
	var digits []byte
	for i, line := range textLines(file) {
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

// textLines returns the lines of a file that a person has saved. It drops the
// invisible characters that editors add, such as the byte-order mark.
func textLines(file []byte) []string {
	text := strings.Map(func(r rune) rune {
		if unicode.Is(unicode.Cf, r) {
			return -1
		}
		return r
	}, decodeText(file))
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n")
}

// decodeText undoes UTF-16, which Notepad offers and PowerShell's > writes.
func decodeText(b []byte) string {
	if len(b) < 2 || len(b)%2 != 0 || !bytes.Contains(b, []byte{0}) {
		return string(b)
	}
	var order binary.ByteOrder = binary.LittleEndian
	if b[0] == 0 || binary.BigEndian.Uint16(b) == byteOrderMark {
		order = binary.BigEndian
	}
	var units []uint16
	for pair := range slices.Chunk(b, 2) {
		units = append(units, order.Uint16(pair))
	}
	return string(utf16.Decode(units))
}
