package main

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	"github.com/udpfab/udpfab/rxd"
)

func checkParser[T comparable](t *testing.T, parse func(string) (T, error), good map[string]T, bad ...string) {
	t.Helper()
	for s, want := range good {
		if got, err := parse(s); got != want || err != nil {
			t.Errorf("%q: got %v, %v; want %v", s, got, err, want)
		}
	}
	for _, s := range append(bad, "-1 ", "1 2", "[") {
		if got, err := parse(s); err == nil || !strings.Contains(err.Error(), "such as") {
			t.Errorf("%q: got %v, %v; want an error with an example", s, got, err)
		}
	}
}

func splitAddress(s string) (host string, port uint16, err error) {
	a, err := parseAddress(s)
	if a.ip.IsValid() {
		return a.ip.String(), a.port, err
	}
	return a.name, a.port, err
}

var (
	parseCount    = countValue(new(uint64), 1, maxCount).parse
	parseDuration = durationValue(nil, 1, maxDuration).parse
)

func TestValues(t *testing.T) {
	checkParser(t, func(s string) (int64, error) { return parseSize(s, 0, diag.MaxSize) }, map[string]int64{
		"0": 0, "064": 64, "64k": 65536, "64K": 65536, " 64 KiB ": 65536, "1MiB": 1 << 20, "1e6": 1e6, "1MB": 1e6, "1.5k": 1536, "1.1k": 1126, "1G": 1 << 30, "8B": 8,
	}, "", "k", "1.5", "1e999", "NaN", "inf", "0x10", "1kk", "2G", "1e")
	checkParser(t, parseCount, map[string]uint64{
		"5": 5, "+5": 5, "1e6": 1e6, "10k": 1e4, "1.1M": 1.1e6,
	}, "0", "0.5", "1e30", "5%")
	checkParser(t, parseDuration, map[string]time.Duration{
		"2": 2e9, "0.2": 2e8, ".2": 2e8, "200ms": 2e8, "200 ms": 2e8, "1e-3": 1e6, "50us": 5e4, "50µs": 5e4, "1m": 6e10, "1m30s": 9e10,
	}, "", "0", "-1s", "1e30", "fast", "0,2")
	checkParser(t, parseShare, map[string]float64{"5%": 0.05, "5 %": 0.05, "0.05": 0.05, "0": 0, "100%": 1}, "", "1", "5", "101%", "%")
	checkParser(t, func(s string) (string, error) {
		host, port, err := splitAddress(s)
		return fmt.Sprint(host, " ", port), err
	}, map[string]string{
		"": " 7471", ":9": " 9", "9000": " 9000", "a.example": "a.example 7471", "a.example:9": "a.example 9", "192.0.2.1:0": "192.0.2.1 0",
		"::1": "::1 7471", "[::1]": "::1 7471", "[::1]:9": "::1 9", "fe80::1%eth0": "fe80::1%eth0 7471", "[fe80::1%eth0]:9": "fe80::1%eth0 9",
	}, "a:", "a:b", "a:65536", "::1::", "192.0.2.256", "192.0.2.0/24", "udp://a:9", "[::1", "a b")
}

func TestBitRates(t *testing.T) {
	checkParser(t, parseBitRate, map[string]int64{
		"0": 0, "500k": 500e3, "100M": 100e6, "100m": 100e6, "1.5G": 1.5e9, "10 Mbit/s": 10e6, "10Mbps": 10e6, "1e6": 1e6,
	}, "", "-1", "10MB", "10MB/s", "fast")
}

func FuzzValues(f *testing.F) {
	for _, s := range []string{"64k", "1e6,0", "0.2", "1m30s", "5%", "[fe80::1%eth0]:9", "1e999"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		sizes, _ := parseSizes(s)
		for _, n := range sizes {
			if again, err := parseSize(sizeText(n), 0, diag.MaxSize); err != nil || again != int64(n) {
				t.Errorf("size %d came back as %d, %v", n, again, err)
			}
		}
		if n, err := parseCount(s); err == nil && (n < 1 || n > maxCount) {
			t.Errorf("count %d", n)
		}
		if d, err := parseDuration(s); err == nil && (d < 1 || d > maxDuration) {
			t.Errorf("time %v", d)
		}
		if p, err := parseShare(s); err == nil && !(p >= 0 && p <= 1) {
			t.Errorf("share %v", p)
		}
		if host, port, err := splitAddress(s); err == nil && !strings.ContainsAny(host, "[]") {
			if h, p, err := splitAddress(net.JoinHostPort(host, fmt.Sprint(port))); h != host || p != port {
				t.Errorf("%q and %d came back as %q and %d, %v", host, port, h, p, err)
			}
		}
	})
}

const sampleSecret = "00112233445566778899aabbccddeeff0123456789abcdef0123456789abcdef"

func inUTF16(order binary.AppendByteOrder, s string) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune(s)) {
		b = order.AppendUint16(b, unit)
	}
	return string(b)
}

var savedSecrets = []string{
	sampleSecret,
	"\ufeff" + sampleSecret + "\r\n",
	"\n\n \t" + strings.ToUpper(sampleSecret) + "\u00a0 \n\n",
	"# made on Monday\r" + sampleSecret + " # the new one\r",
	sampleSecret[:8] + " " + sampleSecret[8:40] + "\n" + sampleSecret[40:],
	inUTF16(binary.LittleEndian, "\ufeff"+sampleSecret+"\r\n"),
	inUTF16(binary.BigEndian, "\ufeff"+sampleSecret+"\r\n"),
	inUTF16(binary.LittleEndian, sampleSecret),
	inUTF16(binary.BigEndian, sampleSecret),
}

func TestSecretFiles(t *testing.T) {
	for _, file := range savedSecrets {
		if got, err := parseSecrets(linesOf(t, file)); err != nil || len(got) != 1 || hex.EncodeToString(got[0]) != sampleSecret {
			t.Errorf("%q: got %x, %v", file, got, err)
		}
	}
	other := strings.Repeat("7", secretDigits)
	if got, err := parseSecrets(linesOf(t, other+"\n"+sampleSecret)); err != nil || len(got) != 2 || got[0][0] != 0x77 {
		t.Errorf("two secrets: got %x, %v", got, err)
	}
	for file, want := range map[string]string{
		"":                     "no secret",
		"# " + sampleSecret:    "no secret",
		sampleSecret[1:]:       "63 digits",
		sampleSecret + "0":     "65 digits",
		sampleSecret + other:   "128 digits",
		sampleSecret + "\r\nO": "line 2",
		other + "\n" + strings.Repeat("0", secretDigits): "line 2 is all zeros",
	} {
		if _, err := parseSecrets(linesOf(t, file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q: got %v, want %q", file, err, want)
		}
	}
}

func FuzzSecretFile(f *testing.F) {
	for _, file := range savedSecrets {
		f.Add([]byte(file))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		secrets, err := parseSecrets(linesOf(t, string(file)))
		if (err == nil) != (len(secrets) > 0) {
			t.Fatalf("%d secrets, %v", len(secrets), err)
		}
		for _, s := range secrets {
			again, err := parseSecrets([]string{hex.EncodeToString(s)})
			if len(s) != rxd.SecretLen || err != nil || !bytes.Equal(again[0], s) {
				t.Fatalf("%x came back as %x, %v", s, again, err)
			}
		}
	})
}
