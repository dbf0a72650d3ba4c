//go:build !linux

package testnet

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"

	"github.com/vishvananda/netns"
)

// NewHost skips the test here, so nothing reaches what a Host would call. These
// are as many of the names in the Linux files as portable code needs to compile.

var errNotLinux = errors.New("only Linux has them")

var sigStop, sigCont os.Signal

type (
	Fault struct{}
	relay struct{}
)

func probe() error                             { return errNotLinux }
func gainPrivileges() error                    { return errNotLinux }
func realRoot() bool                           { return false }
func newNamespace() (netns.NsHandle, error)    { return 0, errNotLinux }
func enter(netns.NsHandle, func() error) error { return errNotLinux }
func startOn(int, *exec.Cmd) error             { return errNotLinux }

func join(_, _ *NIC)                       {}
func (*NIC) configure()                    {}
func (*NIC) limitRate(float64, int)        {}
func (*NIC) sentBytes() uint64             { return 0 }
func (*NIC) SetUp(bool)                    {}
func (*NIC) SetMTU(int)                    {}
func (*NIC) AddAddrs() (v4, v6 netip.Addr) { return }
func (*NIC) Renumber()                     {}
func (*Host) routeOverSpines(*NIC)         {}

func (Path) drop(float64, int) *Fault    { return nil }
func (*Host) RefuseSends(float64) *Fault { return nil }
func (*Host) NAT(_, _ uint16) *Fault     { return nil }
func (*Fault) Hits() int                 { return 0 }
func (*Fault) Remove()                   {}

func startRelay(*Host) *relay      { return nil }
func (*relay) setShape(int, Shape) {}
