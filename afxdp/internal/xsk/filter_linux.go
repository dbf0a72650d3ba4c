package xsk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// maxDestinations bounds the destinations of one NIC.
const maxDestinations = 4096

// A filter is the XDP program and its maps. It steers datagrams to sockets by VLAN,
// destination address, port and context, and passes all else to the kernel.
// Nothing is pinned, so it ends with the process.
type filter struct {
	ruleMap *ebpf.Map // key -> rule
	sockets *ebpf.Map // port*Queues + queue -> socket
	prog    *ebpf.Program
	link    link.Link
	mu      sync.Mutex // guards ruleMap, and what is steered to each port
}

// A Destination is where a datagram is addressed to.
type Destination struct {
	Addr netip.AddrPort
	VLAN uint16 // zero for a frame without a tag
}

// A Context is one of Count receivers that share a destination. It gets the
// datagrams whose payload has its Number at Offset, and number 0 also gets
// those that name no context. With a Count below 2 it gets everything.
type Context struct{ Number, Count, Offset int }

// A key is a Destination as the program builds it from a frame. The first two
// words hold an IPv6 or IPv4-mapped address, as two loads of 32 bits each.
type key [3]uint64

func keyOf(d Destination) key {
	ip := d.Addr.Addr().As16()
	load := func(at int) uint64 { return uint64(binary.NativeEndian.Uint32(ip[at:])) }
	return key{load(0)<<32 | load(4), load(8)<<32 | load(12), uint64(wire16(d.VLAN))<<16 | uint64(wire16(d.Addr.Port()))}
}

// A rule tells the program which port gets a datagram.
type rule struct {
	// ContextAt is where the context's number is, counted from the UDP header.
	// It is zero if there are no contexts, and Ports[0] then gets everything.
	ContextAt uint16
	Ports     [256]uint16 // by that number
}

// noPort in a rule leaves the datagram to the kernel.
const noPort = 0xffff

// ErrLoad is part of Open's error if the kernel has refused the program or its maps.
var ErrLoad = errors.New("load the XDP program")

// load makes a filter that passes everything until Steer.
func (f *filter) load(cfg Config) (err error) {
	f.ruleMap, err = ebpf.NewMap(&ebpf.MapSpec{
		Name: "udpfab_rules", Type: ebpf.Hash, Flags: unix.BPF_F_NO_PREALLOC,
		KeySize: uint32(binary.Size(key{})), ValueSize: uint32(binary.Size(rule{})), MaxEntries: maxDestinations,
	})
	if err != nil {
		return err
	}
	f.sockets, err = ebpf.NewMap(&ebpf.MapSpec{
		Name: "udpfab_sockets", Type: ebpf.XSKMap,
		KeySize: 4, ValueSize: 4, MaxEntries: uint32(len(cfg.Rings) * cfg.Queues),
	})
	if err != nil {
		return err
	}
	spec := &ebpf.ProgramSpec{
		Name: "udpfab", Type: ebpf.XDP, AttachType: ebpf.AttachXDP,
		Instructions: program(cfg, f.ruleMap, f.sockets),
	}
	if cfg.MultiBuffer {
		spec.Flags = unix.BPF_F_XDP_HAS_FRAGS
	}
	if f.prog, err = ebpf.NewProgram(spec); errors.Is(err, unix.EACCES) {
		// A variable offset in a frame may need CAP_PERFMON. The program for long frames reads a copy instead.
		cfg.MultiBuffer = true
		spec.Instructions = program(cfg, f.ruleMap, f.sockets)
		if prog, copyErr := ebpf.NewProgram(spec); copyErr == nil {
			f.prog, err = prog, nil
		}
	}
	return err
}

// Attach starts the program. The kernel refuses if another is there.
func (p *Pool) Attach() (err error) {
	flags := link.XDPDriverMode
	if p.cfg.Generic {
		flags = link.XDPGenericMode
	}
	p.filter.link, err = link.AttachXDP(link.XDPOptions{Program: p.filter.prog, Interface: p.cfg.Ifindex, Flags: flags})
	return err
}

// Steer makes wanted the destinations for which a context's datagrams come to the port.
// Those that the program has looked up already still arrive. It is safe for concurrent use.
func (p *Port) Steer(wanted []Destination, c Context) (failure error) {
	p.pool.filter.mu.Lock()
	defer p.pool.filter.mu.Unlock()
	p.context = c
	for d := range p.steered {
		if !slices.Contains(wanted, d) {
			p.withdraw(d)
		}
	}
	for _, d := range wanted {
		p.steered[d] = true
		if err := p.pool.writeRule(d); err != nil {
			p.withdraw(d)
			failure = fmt.Errorf("steer %v to the link: %w", d.Addr, err)
		}
	}
	return failure
}

func (p *Port) withdraw(d Destination) {
	delete(p.steered, d)
	// If the rule cannot be rewritten, the kernel's sockets serve all contexts.
	if p.pool.writeRule(d) != nil {
		_ = p.pool.filter.ruleMap.Delete(keyOf(d)) // fails only if it is absent
	}
}

// writeRule gives the program the rule for d, from the ports to which d is steered.
func (p *Pool) writeRule(d Destination) error {
	r := new(rule)
	for i := range r.Ports {
		r.Ports[i] = noPort
	}
	var last *Context
	for _, port := range p.ports {
		c := &port.context
		if !port.steered[d] {
			continue
		}
		if last != nil && (last.Count != c.Count || last.Offset != c.Offset || r.Ports[c.Number] != noPort) {
			return errors.New("another endpoint on the NIC has that address and port")
		}
		last, r.Ports[c.Number] = c, uint16(port.index)
	}
	if last == nil {
		return p.filter.ruleMap.Delete(keyOf(d))
	}
	if last.Count > 1 {
		r.ContextAt = uint16(udpLen + last.Offset)
		for unnamed := last.Count; unnamed < len(r.Ports); unnamed++ {
			r.Ports[unnamed] = r.Ports[0]
		}
	}
	return p.filter.ruleMap.Put(keyOf(d), r)
}

// close detaches and unloads the filter.
func (f *filter) close() {
	if f.link != nil {
		// Closing is not enough while a child between fork and exec has the descriptor.
		_ = f.link.Detach()
		_ = f.link.Close()
	}
	_ = f.prog.Close()
	_ = f.sockets.Close()
	_ = f.ruleMap.Close()
}
