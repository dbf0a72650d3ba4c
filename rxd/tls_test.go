package rxd_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

var authority = testca.New("ours")

// openAs opens an endpoint whose certificate has a common name, and its host's address.
func (n *simNet) openAs(name string) *simNode {
	host := n.NewHost()
	return n.openOn(host, rxd.Config{TLS: authority.Config(name, host.Addr().String())})
}

// commonName returns who a handle's peer has proved to be, or "".
func commonName(e *rxd.Endpoint, peer av.Addr) string {
	state, ok := e.PeerTLS(peer)
	if !ok {
		return ""
	}
	return state.PeerCertificates[0].Subject.CommonName
}

// isRefused checks that the next entry is of an operation that never left, for a reason.
func (e *simNode) isRefused(reason string) {
	e.net.t.Helper()
	_ = e.refusal(reason)
}

// refusal is isRefused for a test that looks further into the error.
func (e *simNode) refusal(reason string) error {
	e.net.t.Helper()
	err := e.next().Err
	if !errors.Is(err, rxd.ErrUnreachable) || !errors.Is(err, rxd.ErrNotSent) || !strings.Contains(err.Error(), reason) {
		e.net.t.Fatalf("got %v, want an operation that was not sent because %q", err, reason)
	}
	return err
}

func TestPeerTLSSaysWhoSent(t *testing.T) {
	n := newSimNet(t)
	server, alice, bob := n.openAs("server"), n.openAs("alice"), n.openAs("bob")
	if _, ok := alice.PeerTLS(alice.handle(server)); ok {
		t.Error("a peer is known before any handshake")
	}
	for name, client := range map[string]*simNode{"alice": alice, "bob": bob} {
		got := client.delivers(server, 10)
		state, _ := server.PeerTLS(got.Peer)
		if commonName(server.Endpoint, got.Peer) != name || state.Version != tls.VersionTLS13 || len(state.VerifiedChains) != 1 {
			t.Errorf("the message of %s came from %+v", name, state)
		}
		if got := commonName(client.Endpoint, client.handle(server)); got != "server" || !client.Info().Encrypted {
			t.Errorf("%s talks to %q", name, got)
		}
	}

	alice.send(server, nil)
	alice.succeeds(1)
	alice.Close()
	n.Run(time.Second)
	if got := commonName(server.Endpoint, server.receives(nil).Peer); got != "alice" {
		t.Errorf("the last message of a client that has closed came from %q", got)
	}

	a, b := n.pair()
	if _, ok := b.PeerTLS(a.delivers(b, 1).Peer); ok {
		t.Error("a plain session has a certificate")
	}
}

func groupConfig(change func(*tls.Config)) rxd.Config {
	cfg := authority.Config("member")
	cfg.ServerName = "member"
	if change != nil {
		change(cfg)
	}
	return rxd.Config{TLS: cfg}
}

func showing(issuer *testca.Authority, name string, change func(*x509.Certificate)) rxd.Config {
	template := testca.Template(name)
	if change != nil {
		change(template)
	}
	return groupConfig(func(c *tls.Config) { c.Certificates = []tls.Certificate{issuer.Issue(template)} })
}

func TestTLSFailuresAreNamedAndCounted(t *testing.T) {
	good, foreign := groupConfig(nil), showing(testca.New("theirs"), "member", nil)
	expired := showing(authority, "member", func(c *x509.Certificate) { c.NotAfter = c.NotBefore.Add(time.Hour) })
	empty := groupConfig(func(c *tls.Config) { c.Certificates = nil })
	picky := groupConfig(func(c *tls.Config) {
		c.VerifyConnection = func(tls.ConnectionState) error { return errors.New("revoked\x1b[2J\n") }
	})
	secret := rxd.Config{Secret: simSecret(0)}
	for name, c := range map[string]struct {
		client, server         rxd.Config
		err, log               string
		clientDrop, serverDrop string
	}{
		"the server's authority": {good, foreign, "authority that this endpoint does not trust", "turned down this endpoint's", "unknown_authority", "certificate_refused"},
		"the client's authority": {foreign, good, "does not trust the authority", "authority that this endpoint does not trust", "certificate_refused", "unknown_authority"},
		"the server's expiry":    {good, expired, "its certificate has expired", "turned down this endpoint's", "expired_certificate", "certificate_refused"},
		"the client's expiry":    {expired, good, "this endpoint's certificate has expired", "its certificate has expired", "certificate_refused", "expired_certificate"},
		"the server's name":      {good, showing(authority, "other", nil), "valid for other, not member", "turned down", "wrong_name", "certificate_refused"},
		"the server has none":    {good, empty, "it has no certificate", "Config.TLS gave no certificate", "no_certificate", "tls_failed"},
		"the client has none":    {empty, good, "it requires a certificate", "it showed no certificate", "certificate_refused", "no_certificate"},
		"the client's callback":  {picky, good, `turned down its certificate (revoked\x1b[2J\n)`, "turned down", "bad_certificate", "certificate_refused"},
		"the server's callback":  {good, picky, "turned down this endpoint's", "revoked", "certificate_refused", "bad_certificate"},
		"a client's secret":      {secret, good, "it requires a certificate", "", "", "no_certificate"},
		"a plain client":         {rxd.Config{}, good, "it requires a certificate", "", "", "no_certificate"},
		"a server's secret":      {good, secret, "it uses a secret", "", "", "unexpected_certificate"},
		"a plain server":         {good, rxd.Config{}, "it has no certificate or secret", "", "", "unexpected_certificate"},
		"a server that asks for none": {
			foreign, groupConfig(func(c *tls.Config) { c.ClientAuth = tls.RequireAnyClientCert }),
			"does not trust the authority", "", "certificate_refused", "unknown_authority",
		},
		"a server with no authority": {
			good, groupConfig(func(c *tls.Config) { c.RootCAs = nil }), "its log says why", "no ClientCAs", "tls_failed", "tls_failed",
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			var log bytes.Buffer
			c.server.Logger = slog.New(slog.NewTextHandler(&log, nil))
			c.server.OnPeer = func(event rxd.PeerEvent) { t.Errorf("the server's application heard of %+v", event) }
			client, server, seen := n.open(c.client), n.open(c.server), n.record()
			client.send(server, []byte("private"))
			client.isRefused(c.err)
			if n.Elapsed() > 2*time.Second {
				t.Errorf("the error took %v", n.Elapsed())
			}
			server.holdsNothing()
			if drops := client.Stats().Drops; c.clientDrop != "" && drops[c.clientDrop] != 1 {
				t.Errorf("the client's drops are %v", drops)
			}
			if drops := server.Stats().Drops; drops[c.serverDrop] == 0 || !strings.Contains(log.String(), c.log) {
				t.Errorf("the server's drops are %v, and its log is %s", drops, &log)
			}
			if slices.ContainsFunc(*seen, func(d sim.Datagram) bool { return simHeader(&d).Type == wire.TypeData }) || !n.Idle() {
				t.Error("a session opened, or something is left of the handshake")
			}
		})
	}
}

func TestTLSErrorsKeepTheirCause(t *testing.T) {
	n := newSimNet(t)
	client := n.open(groupConfig(nil))
	client.send(n.open(showing(authority, "other", nil)), nil)
	if _, ok := errors.AsType[x509.HostnameError](client.refusal("another name")); !ok {
		t.Error("the error does not wrap that of crypto/x509")
	}
}

func TestTLSConfigMustBeUsable(t *testing.T) {
	for want, cfg := range map[string]rxd.Config{
		"both Secret and TLS":  {TLS: testca.Group(), Secret: simSecret(0)},
		"Libfabric wire":       {TLS: testca.Group(), Wire: rxd.Libfabric},
		"rules out TLS 1.3":    groupConfig(func(c *tls.Config) { c.MaxVersion = tls.VersionTLS12 }),
		"so anyone would pass": groupConfig(func(c *tls.Config) { c.InsecureSkipVerify = true }),
	} {
		cfg.Driver = sim.New(1).NewHost()
		if _, err := rxd.Open(cfg); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if err := newSimNet(t).open(groupConfig(nil)).SetSecrets(simSecret(0)); err == nil {
		t.Error("an endpoint with certificates took a secret")
	}
}

// The two settings are shaped as go-spiffe's are: callbacks do everything.
func TestTLSCallbacksAloneSuffice(t *testing.T) {
	workload := func(id, wanted string) rxd.Config {
		cert := authority.Issue(testca.Template(id))
		return rxd.Config{TLS: &tls.Config{
			InsecureSkipVerify: true, ClientAuth: tls.RequireAnyClientCert,
			GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &cert, nil },
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &cert, nil },
			VerifyPeerCertificate: func(raw [][]byte, _ [][]*x509.Certificate) error {
				leaf, err := x509.ParseCertificate(raw[0])
				if err == nil {
					_, err = leaf.Verify(x509.VerifyOptions{Roots: authority.Pool(), DNSName: wanted})
				}
				return err
			},
		}}
	}
	n := newSimNet(t)
	web, db, batch := n.open(workload("web", "db")), n.open(workload("db", "web")), n.open(workload("batch", "db"))
	web.delivers(db, 100)
	db.delivers(web, 100)
	batch.send(db, nil)
	batch.isRefused("turned down this endpoint's certificate")

	var from string
	chooser := n.open(rxd.Config{TLS: &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		from = hello.Conn.RemoteAddr().String()
		return authority.Config(hello.ServerName), nil // It asks for no certificate, and gets one all the same.
	}}})
	client := n.open(groupConfig(nil))
	if got := client.delivers(chooser, 1); commonName(chooser.Endpoint, got.Peer) != "member" || from != got.From.String() {
		t.Errorf("the callback saw %v, and the message came from %v", from, got.From)
	}
}

// insertNamed is av.Vector.Resolve without a resolver.
func (e *simNode) insertNamed(peer *simNode, name string) av.Addr {
	return av.Addr((*addrtab.Table)(e.AV()).InsertNamed(peer.LocalAddr(), name))
}

// Whoever opened the session, and whenever the address was inserted, a send goes
// only to a peer that would have passed had we dialled.
func TestTLSSendsGoOnlyToTheExpectedPeer(t *testing.T) {
	serverOnly := func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth} }
	for _, order := range []string{"we dial", "inserted, then it dials", "it dials, then inserted"} {
		for name, c := range map[string]struct {
			hosts                []string // "" stands for its address
			change               func(*x509.Certificate)
			serverName, resolved string
			passes               bool
		}{
			"its address":           {hosts: []string{"peer", ""}, passes: true},
			"another address":       {hosts: []string{"peer", "192.0.2.1"}},
			"the name resolved":     {hosts: []string{"peer"}, resolved: "peer", passes: true},
			"another name":          {hosts: []string{"peer", ""}, resolved: "other"},
			"ServerName":            {hosts: []string{"peer"}, serverName: "peer", resolved: "other", passes: true},
			"another ServerName":    {hosts: []string{"peer", ""}, serverName: "other", resolved: "peer"},
			"a client's only":       {hosts: []string{"peer", ""}, change: serverOnly},
			"a name that it checks": {hosts: []string{"peer", "banned"}, resolved: "banned"},
		} {
			t.Run(order+"/"+name, func(t *testing.T) {
				n := newSimNet(t)
				ourHost, itsHost := n.NewHost(), n.NewHost()
				ours := authority.Config("us", ourHost.Addr().String())
				ours.ServerName = c.serverName
				ours.VerifyConnection = func(state tls.ConnectionState) error {
					if state.ServerName == "banned" {
						return errors.New("banned")
					}
					return nil
				}
				hosts := slices.Clone(c.hosts)
				if i := slices.Index(hosts, ""); i >= 0 {
					hosts[i] = itsHost.Addr().String()
				}
				template := testca.Template(hosts...)
				if c.change != nil {
					c.change(template)
				}
				its := &tls.Config{Certificates: []tls.Certificate{authority.Issue(template)}, RootCAs: authority.Pool()}
				us, it := n.openOn(ourHost, rxd.Config{TLS: ours}), n.openOn(itsHost, rxd.Config{TLS: its})

				if order == "it dials, then inserted" {
					it.delivers(us, 1)
				}
				handle := us.insertNamed(it, c.resolved)
				if order == "inserted, then it dials" && c.passes {
					it.delivers(us, 1)
				} else if order == "inserted, then it dials" {
					it.send(us, nil)
					it.isRefused("it has inserted this endpoint's address")
				}
				us.post(rxd.Op{Kind: rxd.OpSend, Peer: handle, Buf: []byte("private")})
				if c.passes {
					us.succeeds(1)
					it.receives([]byte("private"))
					return
				}
				us.isRefused("certificate")
				us.holdsNothing()
				it.holdsNothing()
			})
		}
	}
}

// The network swaps two members' addresses, so an opening for one reaches the other.
func TestTLSRelayedOpeningFails(t *testing.T) {
	n := newSimNet(t)
	client, meant, other := n.openAs("client"), n.openAs("meant"), n.openAs("other")
	n.Hook = func(d *sim.Datagram) bool {
		switch {
		case d.To == meant.LocalAddr():
			n.Inject(sim.Datagram{From: d.From, To: other.LocalAddr(), Data: d.Data})
		case d.From == other.LocalAddr():
			n.Inject(sim.Datagram{From: meant.LocalAddr(), To: d.To, Data: d.Data})
		}
		return false
	}
	client.send(meant, []byte("private"))
	client.isRefused("another name")
	other.holdsNothing()

	// Nor can that member open a session from the address, and so take its place.
	n.Hook = func(d *sim.Datagram) bool {
		if d.From == other.LocalAddr() {
			n.Inject(sim.Datagram{From: meant.LocalAddr(), To: d.To, Data: d.Data})
		} else {
			n.Inject(sim.Datagram{From: d.From, To: other.LocalAddr(), Data: d.Data})
		}
		return false
	}
	other.send(client, nil)
	other.isRefused("does not pass for the name")
	client.holdsNothing()
}

// longChain returns settings whose chain has about 1.3 KiB for each link.
func longChain(links int) rxd.Config {
	issuer := authority
	for i := range links {
		issuer = issuer.Intermediate(fmt.Sprint(i, strings.Repeat("x", 500)))
	}
	return showing(issuer, "member", nil)
}

func TestTLSLongChainOutlastsLoss(t *testing.T) {
	cfg := longChain(20)
	for seed := range uint64(10) {
		n := &simNet{Network: sim.New(seed), t: t}
		n.Faults = sim.Faults{Loss: 0.2, Duplicate: 0.05, Reorder: 0.1, Delay: 5 * time.Millisecond}
		n.Hook = func(d *sim.Datagram) bool {
			if n.Rand.IntN(50) == 0 {
				d.Data[n.Rand.IntN(len(d.Data))] ^= 1 << n.Rand.IntN(8)
			}
			return true
		}
		a, b := n.open(cfg), n.open(cfg)
		state, _ := b.PeerTLS(a.delivers(b, 1).Peer)
		if len(state.PeerCertificates) != 21 || n.Elapsed() > 3*time.Second {
			t.Errorf("seed %d: %d certificates in %v", seed, len(state.PeerCertificates), n.Elapsed())
		}
	}
}

func TestTLSChainBeyondTheLimitIsNamed(t *testing.T) {
	n := newSimNet(t)
	client := n.open(longChain(60))
	client.send(n.open(groupConfig(nil)), nil)
	client.isRefused("more than the 64 KiB")
}

// Each packet of an opening is in turn the last that a server sees before it restarts.
func TestTLSOpeningOutlastsARestart(t *testing.T) {
	cfg := groupConfig(nil)
	for last := 1; ; last++ {
		n := newSimNet(t)
		client, server := n.open(cfg), n.open(cfg)
		count, opened := 0, false
		n.Hook = func(d *sim.Datagram) bool {
			count++
			opened = opened || simHeader(d).Type == wire.TypeData && d.To == client.LocalAddr()
			return count <= last
		}
		client.send(server, nil)
		n.Run(time.Millisecond)
		if opened {
			return
		}
		server.crash()
		n.Hook = nil
		server = n.openOn(server.host, cfg)
		client.succeeds(1)
		server.receives(nil)
	}
}

func TestTLSHandshakesAreBounded(t *testing.T) {
	n := newSimNet(t)
	server := n.open(groupConfig(nil))
	// Each client proves its address, and then says no more.
	hello := func(from netip.AddrPort, id uint64, cookie []byte) {
		var body wire.Hello
		copy(body.Cookie[:], cookie)
		h := wire.Header{Type: wire.TypeHello, Sealed: true, KeyPhase: true, Number: id}
		n.Inject(sim.Datagram{From: from, To: server.LocalAddr(), Data: h.Append(nil, body.Append(nil))})
	}
	var silent []netip.Addr
	n.Hook = func(d *sim.Datagram) bool {
		if h := simHeader(d); h.Type == wire.TypeRetry && slices.Contains(silent, d.To.Addr()) {
			hello(d.To, h.Session, d.Data[wire.HeaderLen:])
		}
		return true
	}
	stall := func(count uint64) {
		host := n.NewHost().Addr()
		silent = append(silent, host)
		for id := range count {
			hello(netip.AddrPortFrom(host, 9), id+1, nil)
			n.Run(50 * time.Microsecond)
		}
	}
	drops := func(reason string) uint64 { return server.Stats().Drops[reason] }

	stall(300)
	if got := drops("too_many_handshakes"); got != 300-256 {
		t.Errorf("%d of one host's 300 handshakes were turned away", got)
	}
	n.open(groupConfig(nil)).delivers(server, 1)
	if n.Elapsed() > 100*time.Millisecond {
		t.Errorf("that host held another up until %v", n.Elapsed())
	}
	for range 4 {
		stall(200)
	}
	if got := drops("too_many_handshakes"); got != 44+256+800-1024 {
		t.Errorf("%d handshakes were turned away in all", got)
	}
	n.open(groupConfig(nil)).delivers(server, 1)
	if got := drops("handshake_timeout"); got != 1 || n.Elapsed() > 2*time.Second {
		t.Errorf("after %v, %d stalled handshakes had made way", n.Elapsed(), got)
	}
	n.Run(simTimeout)
	if got := drops("handshake_timeout"); got != 1024 {
		t.Errorf("%d of 1024 stalled handshakes have ended", got)
	}
}

func TestTLSHidesCertificatesAndCannotBeReplayed(t *testing.T) {
	n := newSimNet(t)
	seen := n.record()
	s := newSimSample(n.openAs("a name of our own"), n.openAs("a name of our own"))
	s.run(8000)
	for _, d := range *seen {
		if bytes.Contains(d.Data, []byte("our own")) || bytes.Contains(d.Data, simBytes()[:16]) {
			t.Fatalf("a certificate or a payload shows in %x", d.Data)
		}
	}
	s.a.Close()
	n.Run(time.Millisecond)
	n.Hook = nil
	clear(s.mem)
	n.replay(*seen)
	s.b.holdsNothing()
	if slices.Max(s.mem) != 0 || s.b.Stats().Peers != 0 {
		t.Error("the replay opened a session")
	}
}

// The insert is first noticed as the session ends, when it is too late to check the name.
func TestTLSSessionEndsJustAfterItsPeerIsInserted(t *testing.T) {
	n := newSimNet(t)
	client, server := n.open(groupConfig(nil)), n.open(groupConfig(nil))
	client.delivers(server, 1)
	n.Run(time.Second)
	server.handle(client)
	n.Run(7 * simTimeout)
	server.delivers(client, 1)
}

// The client's certificate has no name for its address, and yet it can say that it has restarted.
func TestTLSServerNoticesARestartedClient(t *testing.T) {
	renewed := testca.Template("client")
	renewed.NotAfter = renewed.NotAfter.Add(time.Hour)
	for name, c := range map[string]struct {
		template *x509.Certificate
		want     error
	}{
		"the same":     {testca.Template("client"), rxd.ErrPeerRestarted},
		"renewed":      {renewed, rxd.ErrPeerRestarted},
		"another peer": {testca.Template("other"), rxd.ErrUnreachable},
	} {
		n := newSimNet(t)
		client, server := n.open(rxd.Config{TLS: authority.Config("client")}), n.openAs("server")
		peer := client.delivers(server, 1).Peer
		client.crash()
		n.openOn(client.host, rxd.Config{TLS: &tls.Config{Certificates: []tls.Certificate{authority.Issue(c.template)}, RootCAs: authority.Pool()}})
		server.post(rxd.Op{Kind: rxd.OpSend, Peer: peer})
		if err := server.next().Err; !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
