//go:build !linux

package testnet

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
)

// NewHost skips the test here, so nothing reaches what a Host would call.

var errNotLinux = errors.New("only Linux has them")

func probe() error          { return errNotLinux }
func gainPrivileges() error { return errNotLinux }
func realRoot() bool        { return false }

var sigStop, sigCont os.Signal

type namespace struct{}

func newNamespace() (namespace, error)  { return namespace{}, errNotLinux }
func (namespace) close()                {}
func (namespace) do(func() error) error { return errNotLinux }
func raiseLoopback() error              { return errNotLinux }
func startOn(int, *exec.Cmd) error      { return errNotLinux }

func (*NIC) create() error                     { return errNotLinux }
func (*NIC) configure() error                  { return errNotLinux }
func (*NIC) settle() error                     { return errNotLinux }
func (*NIC) setUp(bool) error                  { return errNotLinux }
func (*NIC) setMTU(int) error                  { return errNotLinux }
func (*NIC) setFeatures(bool, ...string) error { return errNotLinux }
func (*NIC) addAddrs(_, _ netip.Addr) error    { return errNotLinux }
func (*NIC) limitRate(float64, int) error      { return errNotLinux }

type table struct{}

func dropOnArrival(*NIC, float64, int) *table    { return nil }
func dropOnOutput(*Host, float64) *table         { return nil }
func redirectPort(*Host, uint16, uint16) *table  { return nil }
func translatePort(*Host, uint16, uint16) *table { return nil }
func (*table) hits() int                         { return 0 }
func (*table) remove()                           {}

type relay struct{}

func startRelay(*Host) *relay      { return nil }
func (*relay) setShape(int, Shape) {}

func routeOver([]*NIC, *NIC) error             { return errNotLinux }
func masquerade(*Host) *table                  { return nil }
func addRejectingRoute(netip.Addr, bool) error { return errNotLinux }

func (*NIC) sentBytes() uint64 { return 0 }

// Renumber needs Linux.
func (*NIC) Renumber() {}
