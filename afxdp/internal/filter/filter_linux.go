package filter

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

// A Config shapes a Filter.
type Config struct {
	Ifindex       int
	Ports, Queues int  // each port has a socket on each queue
	MaxFrame      int  // longer frames go to the kernel
	MultiBuffer   bool // a frame may fill several buffers

	// PassUnfinished leaves to the kernel a datagram whose sender, on this
	// machine, left the checksum to a device that it never crossed. Only the
	// kernel knows whether it is one datagram or a train to be split.
	PassUnfinished bool
}

// A Filter is a loaded program and its maps. Nothing is pinned, so it ends with
// the process. It is safe for concurrent use.
type Filter struct {
	cfg     Config
	ruleMap *ebpf.Map // key -> rule
	sockets *ebpf.Map // port*Queues + queue -> socket
	prog    *ebpf.Program
	link    link.Link

	mu       sync.Mutex
	claimers map[Destination]map[Context]int // the port of each context
}

// A Destination is where a datagram is addressed to.
type Destination struct {
	Addr netip.AddrPort
	VLAN uint16 // zero for a frame without a tag
}

// A Context is one of Count receivers that share a destination. It gets the
// datagrams whose payload has its Number at Offset, and number 0 also gets
// those that name no context. The zero Context gets everything.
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

// Load loads a filter that passes everything until Steer.
func Load(cfg Config) (*Filter, error) {
	f := &Filter{cfg: cfg, claimers: make(map[Destination]map[Context]int)}
	if err := f.load(); err != nil {
		f.Close()
		return nil, fmt.Errorf("load the XDP program: %w", err)
	}
	return f, nil
}

func (f *Filter) load() (err error) {
	f.ruleMap, err = ebpf.NewMap(&ebpf.MapSpec{
		Name: "udpfab_rules", Type: ebpf.Hash, Flags: unix.BPF_F_NO_PREALLOC,
		KeySize: uint32(binary.Size(key{})), ValueSize: uint32(binary.Size(rule{})), MaxEntries: maxDestinations,
	})
	if err != nil {
		return err
	}
	f.sockets, err = ebpf.NewMap(&ebpf.MapSpec{
		Name: "udpfab_sockets", Type: ebpf.XSKMap,
		KeySize: 4, ValueSize: 4, MaxEntries: uint32(f.cfg.Ports * f.cfg.Queues),
	})
	if err != nil {
		return err
	}
	spec := &ebpf.ProgramSpec{
		Name: "udpfab", Type: ebpf.XDP, AttachType: ebpf.AttachXDP,
		Instructions: program(f.cfg, f.ruleMap, f.sockets),
	}
	if f.cfg.MultiBuffer {
		spec.Flags = unix.BPF_F_XDP_HAS_FRAGS
	}
	f.prog, err = ebpf.NewProgram(spec)
	return err
}

// Attach starts the filter. The kernel refuses if another program is there.
func (f *Filter) Attach(generic bool) (err error) {
	flags := link.XDPDriverMode
	if generic {
		flags = link.XDPGenericMode
	}
	f.link, err = link.AttachXDP(link.XDPOptions{Program: f.prog, Interface: f.cfg.Ifindex, Flags: flags})
	return err
}

// SetSocket names a port's socket on one queue.
func (f *Filter) SetSocket(port, queue, fd int) error {
	return f.sockets.Put(uint32(port*f.cfg.Queues+queue), uint32(fd))
}

// Steer makes wanted the destinations for which a context's datagrams go to a port's
// sockets. It takes those that it last returned for them, and returns those that
// now hold. Datagrams that the program has looked up already still arrive.
func (f *Filter) Steer(had, wanted []Destination, c Context, port int) (has []Destination, failure error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, d := range had {
		if slices.Contains(wanted, d) {
			has = append(has, d)
		} else {
			f.release(d, c)
		}
	}
	for _, d := range wanted {
		if slices.Contains(has, d) {
			continue
		}
		if err := f.claim(d, c, port); err != nil {
			failure = fmt.Errorf("steer %v to the link: %w", d.Addr, err)
			continue
		}
		has = append(has, d)
	}
	return has, failure
}

func (f *Filter) claim(d Destination, c Context, port int) error {
	ports := f.claimers[d]
	for other := range ports {
		if other.Number == c.Number || other.Count != c.Count || other.Offset != c.Offset {
			return errors.New("another endpoint on the NIC has that address and port")
		}
	}
	if ports == nil {
		ports = make(map[Context]int)
		f.claimers[d] = ports
	}
	ports[c] = port
	err := f.ruleMap.Put(keyOf(d), ruleOf(ports))
	if err != nil {
		f.release(d, c)
	}
	return err
}

func (f *Filter) release(d Destination, c Context) {
	ports := f.claimers[d]
	delete(ports, c)
	if len(ports) == 0 {
		delete(f.claimers, d)
	}
	// If the rule cannot be rewritten, the kernel's sockets serve all contexts.
	if len(ports) == 0 || f.ruleMap.Put(keyOf(d), ruleOf(ports)) != nil {
		_ = f.ruleMap.Delete(keyOf(d)) // fails only if it is absent
	}
}

func ruleOf(ports map[Context]int) *rule {
	r := new(rule)
	for i := range r.Ports {
		r.Ports[i] = noPort
	}
	for c, port := range ports {
		r.Ports[c.Number] = uint16(port)
		if c.Count <= 1 {
			continue
		}
		r.ContextAt = uint16(udpLen + c.Offset)
		if c.Number == 0 {
			for unnamed := c.Count; unnamed < len(r.Ports); unnamed++ {
				r.Ports[unnamed] = uint16(port)
			}
		}
	}
	return r
}

// Close detaches and unloads the filter.
func (f *Filter) Close() {
	if f.link != nil {
		// Closing is not enough while a child between fork and exec has the descriptor.
		_ = f.link.Detach()
		_ = f.link.Close()
	}
	_ = f.prog.Close()
	_ = f.sockets.Close()
	_ = f.ruleMap.Close()
}
