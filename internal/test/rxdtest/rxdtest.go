// Package rxdtest holds two reliable endpoints to the contract of package rxd,
// whatever link joins them, and has helpers for tests that go further.
package rxdtest

import (
	"reflect"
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
			for c := range reflect.TypeFor[suite]().Methods() {
				run := func(t *testing.T) { p.on(t, c.Func.Interface().(func(suite))) }
				// The cases share the pair, so a failure would spoil the rest.
				if !slices.Contains(without, c.Name) && !t.Run(c.Name, run) {
					return
				}
			}
		})
	}
}

// The exported methods of a suite are its cases.
type suite struct {
	*Pair
	t *testing.T
}

// A Mode is the default settings, with one way to protect packets.
type Mode struct {
	Name string
	rxd.Config
}

// Modes are nothing, a secret and certificates.
var Modes = []Mode{{Name: "plain"}, {"sealed", rxd.Config{Secret: Pattern(1, rxd.SecretLen)}}, {"tls", rxd.Config{TLS: testca.Group()}}}

const (
	eager      = 64 << 10 // the default EagerLimit
	large      = 300_000  // goes by rendezvous
	maxMessage = 1 << 20
)

// classes has a size for each way that bytes travel: none, in one packet, in
// several unasked, and by rendezvous.
var classes = []int{0, 100, 20_000, large}

// on runs one case, which must leave no entry and no message behind.
func (p *Pair) on(t *testing.T, run func(suite)) {
	p.bind(t)
	run(suite{p, t})
	p.A.Sync()
	p.B.Sync()
	for _, s := range []*Side{p.A, p.B} {
		s.WantNoEntry()
		s.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek}, rxd.ErrNoMessage)
		s.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek | rxd.Tagged, Ignore: ^uint64(0)}, rxd.ErrNoMessage)
	}
}
