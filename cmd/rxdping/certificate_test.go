package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A pki is a directory in which openssl makes keys and certificates.
type pki struct {
	t   *testing.T
	dir string
}

func newPKI(t *testing.T) pki {
	testnet.NeedProgram(t, "openssl")
	p := pki{t, t.TempDir()}
	for _, name := range []string{"ca", "foreign"} {
		p.openssl("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=" + name + " -keyout " + name + ".key -out " + name + ".pem")
	}
	return p
}

func (p pki) path(name string) string { return filepath.Join(p.dir, name) }

func (p pki) openssl(args string) {
	p.t.Helper()
	cmd := exec.CommandContext(p.t.Context(), "openssl", strings.Fields(args)...)
	cmd.Dir = p.dir
	if out, err := cmd.CombinedOutput(); err != nil {
		p.t.Fatalf("openssl %s: %v\n%s", args, err, out)
	}
}

// issue makes name.key with a command, and name.pem with an extension and further options.
func (p pki) issue(name, keygen, authority, extension, options string) {
	p.t.Helper()
	p.openssl(strings.Replace(keygen, " ", " -out "+name+".key ", 1))
	p.openssl("req -new -subj /CN=" + name + " -addext " + extension + " -key " + name + ".key -out " + name + ".csr")
	p.openssl("x509 -req -copy_extensions copy -days 1 -in " + name + ".csr -CA " + authority + ".pem -CAkey " + authority + ".key -out " + name + ".pem " + options)
}

// join writes the files one after another, and returns the path of the result.
func (p pki) join(to string, names ...string) string {
	p.t.Helper()
	var all []byte
	for _, name := range names {
		b, err := os.ReadFile(p.path(name))
		if err != nil {
			p.t.Fatal(err)
		}
		all = append(all, b...)
	}
	if err := os.WriteFile(p.path(to), all, 0o600); err != nil {
		p.t.Fatal(err)
	}
	return p.path(to)
}

// as returns arguments, followed by the flags of a certificate's holder.
func (p pki) as(name string, args ...string) []string {
	return append(args, "--cert", p.path(name+".pem"), "--key", p.path(name+".key"), "--ca", p.path("ca.pem"))
}

const (
	ed25519Key = "genpkey -algorithm ed25519"
	onLoopback = "subjectAltName=IP:127.0.0.1"
)

func TestCertificatesFromOpenSSL(t *testing.T) {
	t.Parallel()
	p := newPKI(t)
	p.issue("middle", ed25519Key, "ca", "basicConstraints=critical,CA:true", "")
	p.issue("server", "ecparam -genkey -name prime256v1", "middle", onLoopback, "-text")
	p.join("server.pem", "server.pem", "middle.pem")
	addr, wait := background(t, p.as("server", "serve 127.0.0.1:0")...)

	for name, keygen := range map[string]string{"rsa": "genrsa -traditional 2048", "ed": ed25519Key, "p384": "genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-384"} {
		p.issue(name, keygen, "ca", "extendedKeyUsage=clientAuth", "")
		if o := invoke(t, p.as(name, "-c 1", addr)...).want(0, "encrypted"); o.stderr != "" {
			o.fail("want no warning")
		}
	}
	p.openssl("x509 -in ca.pem -addtrust serverAuth -out trusted.pem")
	pcap, keys := p.path("run.pcapng"), p.path("keys")
	live := invoke(t, "-f -c 10 --json --cert", p.join("both.pem", "ed.key", "ed.pem"), "--ca", p.join("bundle.pem", "foreign.pem", "trusted.pem"),
		"--pcap", pcap, "--key-log", keys, addr).want(0).summary("packets")
	opened := invoke(t, "decode --summary --json --key-log", keys, pcap).want(0).summary()
	if opened["messages"] != 24.0 || opened["packets"] != live["packets"] {
		t.Errorf("decode found %v of the run %v", opened, live)
	}
	if o := invoke(t, "decode --key-log", keys, pcap).want(0, "hello", "tls "); strings.Contains(o.stdout+o.stderr, "malformed") {
		o.fail("want every packet decoded")
	}

	p.issue("outsider", ed25519Key, "foreign", onLoopback, "")
	p.issue("stale", ed25519Key, "ca", onLoopback, "-days -1")
	for want, args := range map[string][]string{
		"does not trust the authority":      p.as("outsider", "-c 1", addr),
		"certificate has expired":           p.as("stale", "-c 1", addr),
		"its certificate is for another na": p.as("ed", "-c 1 --server-name other.test", addr),
		"to match localhost":                p.as("ed", "-c 1", strings.Replace(addr, "127.0.0.1", "localhost", 1)),
		"it requires a certificate":         {"-c 1", addr},
	} {
		if o := invoke(t, args...).want(exitPeer, want); strings.Contains(o.stderr, "rxdping serve") {
			o.fail("want no advice to start a server")
		}
	}
	invoke(t, "-c 1 -W 200ms --dgram", addr).want(exitPeer)
	wait(true).want(0, "authority that this endpoint does not trust", "its certificate has expired", "it has no certificate", `"unknown_authority":1`)
}

func TestBadCertificateFiles(t *testing.T) {
	t.Parallel()
	p := newPKI(t)
	p.issue("node", ed25519Key, "ca", onLoopback, "")
	p.openssl("pkey -in node.key -aes256 -passout pass:word -out locked.key")
	p.openssl("x509 -in node.pem -outform DER -out node.der")
	whole, _ := os.ReadFile(p.path("node.pem"))
	cert, key, ca, host := p.path("node.pem"), p.path("node.key"), p.path("ca.pem"), silentAddr(t)
	for want, args := range map[string][]string{
		"--cert needs --ca":      {"--cert", cert, "--key", key},
		"need --cert":            {"--ca", ca},
		"holds no private key":   {"--cert", cert, "--ca", ca},
		"passphrase":             {"--cert", cert, "--key", p.path("locked.key"), "--ca", ca},
		"not a usable key":       {"--cert", cert, "--key", p.path("ca.key"), "--ca", ca},
		"not in PEM format":      {"--cert", p.path("node.der"), "--key", key, "--ca", ca},
		"CERTIFICATE REQUEST":    {"--cert", p.path("node.csr"), "--key", key, "--ca", ca},
		"cut short":              {"--cert", cert, "--key", key, "--ca", tempFile(t, string(whole[:100]))},
		"--ca: open":             {"--cert", cert, "--key", key, "--ca", p.path("missing")},
		"do not go together":     p.as("node", "--secret-file", newSecretFile(t)),
		"are not encrypted":      p.as("node", "--dgram"),
		"wire has no encryption": p.as("node", "--wire libfabric"),
		"would be overwritten":   p.as("node", "--pcap", key),
	} {
		invoke(t, append(args, host)...).want(exitLocal, want)
	}
}

func TestMeshAdmitsCertificateHolders(t *testing.T) {
	t.Parallel()
	p := newPKI(t)
	p.issue("numbered", ed25519Key, "ca", onLoopback, "")
	p.issue("named", ed25519Key, "ca", "subjectAltName=DNS:localhost", "")
	p.issue("outsider", ed25519Key, "foreign", onLoopback, "")
	first := serveLoopback(t, p.as("numbered")...)
	second := strings.Replace(serveLoopback(t, p.as("named")...), "127.0.0.1", "localhost", 1)
	invoke(t, p.as("numbered", "mesh -c 3 -W 20", first, second)...).want(0, "2 tested", "0 down")
	invoke(t, p.as("outsider", "mesh -c 3 -W 20", first, second)...).want(exitPeer, "2 of 2 hosts failed")
	invoke(t, p.as("numbered", "mesh -c 3 -W 20", first, serveLoopback(t, p.as("outsider")...))...).want(exitPeer, "1 of 2 hosts failed")
}
