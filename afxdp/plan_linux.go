package afxdp

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/netdev"
)

// A request is a link that Open or Probe was asked for. Both decide by its
// plan, so they agree. Its methods need the registry's lock.
type request struct {
	Driver
	iface   netdev.Interface
	bound   binding
	release string // of the kernel
}

func (d Driver) newRequest(bound binding) (*request, error) {
	iface, err := netdev.Lookup(d.Interface)
	return &request{Driver: d, iface: iface, bound: bound, release: kernelRelease()}, err
}

// contexts returns how many links the endpoint has.
func (r *request) contexts() int { return max(r.bound.context.Count, 1) }

// choose calls try for each kind of AF_XDP that the mode allows, best first,
// until one succeeds. If it had to settle for copy mode, it returns why.
func (r *request) choose(try func(zeroCopy bool) error) (why, err error) {
	if r.Mode == Copy {
		return nil, try(false)
	}
	why = try(true)
	if why == nil || r.Mode != Best {
		return nil, why
	}
	return why, try(false)
}

// plan returns a layout for each of the interface's NICs, or the obstacle that
// can be seen without trying. What no privilege would cure comes first.
func (r *request) plan(zeroCopy bool) ([]xsk.Config, error) {
	if err := r.checkInterface(); err != nil {
		return nil, err
	}
	if r.Mode == Auto && r.iface.UnderIPsec {
		return nil, errIPsec
	}
	have := currentPrivileges()
	budget := min(defaultMemory, have.lockable) / len(r.iface.NICs)
	var layouts []xsk.Config
	toLock := 0
	for _, info := range r.iface.NICs {
		if err := r.checkNIC(info, zeroCopy); err != nil {
			return nil, r.blame(info, err)
		}
		if n := findNIC(info); n != nil {
			layouts = append(layouts, n.layout)
			continue
		}
		layout := r.layOut(info, zeroCopy, budget)
		layouts, toLock = append(layouts, layout), toLock+layout.Memory()
	}
	if r.Mode == Auto && !r.bound.hasAddress(r.iface.Addrs) {
		return nil, errNoAddress
	}
	if toLock == 0 {
		return layouts, nil // the process may have dropped privileges that it no longer needs
	}
	return layouts, have.check(toLock)
}

// blame names the NIC that an error is about, unless that is the interface.
func (r *request) blame(nic netdev.NIC, err error) error {
	if nic.Index == r.iface.Index {
		return err
	}
	return fmt.Errorf("its device %s: %w", nic.Name, err)
}

var (
	errNoAddress = errors.New("it has no address for the endpoint, other than link-local ones")
	errIPsec     = errors.New("an IPsec policy covers one of its addresses, and only the socket obeys that")
)

// checkInterface refuses an interface on which XDP would see none of the
// endpoint's traffic.
func (r *request) checkInterface() error {
	iface := &r.iface
	switch {
	case !iface.Ethernet:
		return unsupported("it is not an Ethernet interface")
	case iface.Master != "":
		return unsupported("it is a member of %s, which takes its traffic; name that interface instead", iface.Master)
	case len(iface.VLANs) > 0 && !r.bound.hasAddress(iface.Addrs):
		return unsupported("the endpoint's addresses are not on it; name its VLAN instead (%s)", strings.Join(iface.VLANs, ", "))
	case !r.bound.wildcard() && !slices.Contains(iface.Addrs, r.bound.addr):
		return errors.New(r.bound.addr.String() + " is not one of the interface's addresses")
	case r.bound.context.Number > 0 && !findFirstContext(iface, r.bound.port):
		return errors.New("the endpoint's first context does not use AF_XDP")
	}
	return nil
}

// checkNIC names what keeps the link off one NIC.
func (r *request) checkNIC(info netdev.NIC, zeroCopy bool) error {
	multiBuffer := r.usesMultiBuffer(info, zeroCopy)
	if info.NoEthtool {
		return unsupported("its queues cannot be counted, because the kernel has no CONFIG_ETHTOOL_NETLINK or a sandbox forbids generic netlink")
	}
	if info.Opaque != "" && !r.Generic {
		return unsupported("%s; only Driver.Generic works there", info.Opaque)
	}
	if zeroCopy {
		if r.Generic {
			return unsupported("a generic XDP program rules out zero-copy")
		}
		if err := checkZeroCopy(info, multiBuffer); err != nil {
			return err
		}
	}
	if n := findNIC(info); n != nil {
		return n.admits(zeroCopy, r.Generic, r.contexts()-r.bound.context.Number)
	}
	if !r.Generic {
		if err := checkNative(info, multiBuffer); err != nil {
			return err
		}
	}
	if info.Program != 0 {
		return fmt.Errorf("another XDP program (id %d) is attached, and is left in place: %w", info.Program, unix.EBUSY)
	}
	return nil
}

func (d Driver) probe() (Report, error) {
	registry.Lock()
	defer registry.Unlock()
	r, err := d.newRequest(binding{})
	if err != nil {
		return Report{}, err
	}
	first := r.iface.NICs[0]
	report := Report{Driver: first.Driver}
	for _, nic := range r.iface.NICs {
		report.Queues += nic.RxQueues
	}
	why, err := r.choose(func(zeroCopy bool) error {
		_, err := r.plan(zeroCopy)
		if err == nil {
			report.Link = linkName(zeroCopy)
		}
		return err
	})
	switch {
	case err != nil:
		return report, err
	case why != nil:
		report.Reason = why.Error()
	case d.Mode == Copy:
		report.Reason = "copy mode was asked for"
	case findNIC(first) != nil:
		report.Reason = "this process has it open in zero-copy mode"
	case first.Advertised:
		report.Reason = driverName(first) + " advertises zero-copy; opening a link confirms it"
	default:
		report.Link = nameSockets
		if d.Mode != Auto {
			report.Link = linkName(d.Mode == ZeroCopy)
		}
		report.Reason = "this kernel does not say whether " + driverName(first) + " has zero-copy; opening a link tries it"
	}
	if first.Index != r.iface.Index {
		report.Reason += "; XDP would run on " + nicNames(r.iface.NICs)
	}
	if !r.bound.hasAddress(r.iface.Addrs) {
		report.Reason += "; XDP would be idle: " + errNoAddress.Error()
	}
	if r.iface.UnderIPsec {
		report.Reason += "; XDP would be idle: " + errIPsec.Error()
	}
	return report, nil
}

func nicNames(nics []netdev.NIC) string {
	var names []string
	for _, nic := range nics {
		names = append(names, nic.Name)
	}
	return strings.Join(names, ", ")
}

func linkName(zeroCopy bool) string {
	if zeroCopy {
		return nameZeroCopy
	}
	return nameCopy
}
