// Package rxdtest holds two reliable endpoints to the contract of package rxd,
// whatever link joins them, and has helpers for tests that go further.
package rxdtest

import (
	"crypto/tls"
	"slices"
	"testing"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

// Run runs every kind of operation between two endpoints, in each of the Modes.
//
// It calls open a few times, never while an earlier pair is open. The function
// opens both endpoints with cfg, to which it adds an address and a driver, and
// closes them in t.Cleanup. Each must be reachable at its LocalAddr. They may
// be contexts of scalable endpoints, or one and the same.
//
// The modes and cases named in without are left out, for a wire that lacks them.
// Leaving out "sealed" leaves out "tls" too, whose packets are sealed.
func Run(t *testing.T, open func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint), without ...string) {
	t.Helper()
	for _, mode := range Modes {
		if slices.Contains(without, mode.Name) || mode.TLS != nil && slices.Contains(without, "sealed") {
			continue
		}
		t.Run(mode.Name, func(t *testing.T) {
			a, b := open(t, rxd.Config{Secret: mode.Secret, TLS: mode.TLS, MaxMessage: maxMessage})
			p := Join(t, a, b)
			for _, c := range cases {
				if slices.Contains(without, c.name) {
					continue
				}
				// The cases share the pair, so a failure would spoil the rest.
				if !t.Run(c.name, func(t *testing.T) { p.on(t, c.run) }) {
					return
				}
			}
		})
	}
}

// A Mode is a way to protect packets.
type Mode struct {
	Name   string
	Secret []byte
	TLS    *tls.Config
}

// Config returns the default settings, with m's protection.
func (m Mode) Config() rxd.Config { return rxd.Config{Secret: m.Secret, TLS: m.TLS} }

// Modes are nothing, a secret and certificates.
var Modes = []Mode{{Name: "plain"}, {Name: "sealed", Secret: Pattern(1, rxd.SecretLen)}, {Name: "tls", TLS: testca.Group()}}

const (
	eager      = 64 << 10 // the default EagerLimit
	large      = 300_000  // goes by rendezvous
	maxMessage = 1 << 20
)

// classes has a size for each way that bytes travel: none, in one packet, in
// several unasked, and by rendezvous.
var classes = []int{0, 100, 20_000, large}

var cases = []struct {
	name string
	run  func(*Pair)
}{
	{"Echo", testEcho},
	{"SizesExpected", testSizesExpected},
	{"SizesUnexpected", testSizesUnexpected},
	{"BothWaysInOrder", testBothWaysInOrder},
	{"Entries", testEntries},
	{"GatherScatter", testGatherScatter},
	{"Truncation", testTruncation},
	{"SmallOvertakesLarge", testSmallOvertakesLarge},
	{"Tags", testTags},
	{"NamedPeer", testNamedPeer},
	{"Inject", testInject},
	{"SilentAndMore", testSilentAndMore},
	{"DeliveryComplete", testDeliveryComplete},
	{"Alloc", testAlloc},
	{"MultiRecv", testMultiRecv},
	{"PeekAndClaim", testPeekAndClaim},
	{"Discard", testDiscard},
	{"WriteAndRead", testWriteAndRead},
	{"Spans", testSpans},
	{"WriteWithData", testWriteWithData},
	{"AccessOrder", testAccessOrder},
	{"Atomics", testAtomics},
	{"ConcurrentAtomics", testConcurrentAtomics},
	{"BadAccess", testBadAccess},
	{"BehindFailure", testBehindFailure},
	{"Triggers", testTriggers},
	{"CancelRecv", testCancelRecv},
	{"CancelSend", testCancelSend},
	{"CancelRace", testCancelRace},
	{"CancelAccess", testCancelAccess},
}

// on runs one case, which must leave no entry and no message behind.
func (p *Pair) on(t *testing.T, run func(*Pair)) {
	p.bind(t)
	run(p)
	for _, s := range []*Side{p.A, p.B} {
		s.Sync()
	}
	for _, s := range []*Side{p.A, p.B} {
		s.WantNoEntry()
		for _, op := range []rxd.Op{{Flags: rxd.Peek}, {Flags: rxd.Peek | rxd.Tagged, Ignore: ^uint64(0)}} {
			op.Kind = rxd.OpRecv
			s.Fail(op, rxd.ErrNoMessage)
		}
	}
}
