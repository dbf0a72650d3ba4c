package testnet

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Fault is a set of nftables rules. It lasts until Remove or the test's end.
// Faults add up, and they spare ARP and ICMPv6 so that neighbours stay known.
type Fault struct{ rules []rule }

// A rule has a table and a chain to itself.
type rule struct {
	host  *Host
	chain *nftables.Chain
}

var tableCount atomic.Int64

// add gives a host one more rule, which is the given parts in order.
func (f *Fault) add(h *Host, chain *nftables.Chain, parts ...[]expr.Any) *Fault {
	table := &nftables.Table{Name: fmt.Sprint("fault", tableCount.Add(1)), Family: nftables.TableFamilyINet}
	if chain.Device != "" {
		table.Family = nftables.TableFamilyNetdev
	}
	chain.Name, chain.Table = "chain", table
	r := rule{h, chain}
	r.change(func(c *nftables.Conn) {
		c.AddRule(&nftables.Rule{Table: c.AddTable(table), Chain: c.AddChain(chain), Exprs: slices.Concat(parts...)})
	})
	f.rules = append(f.rules, r)
	return f
}

func (r rule) conn() *nftables.Conn { return &nftables.Conn{NetNS: int(r.host.ns)} }

func (r rule) change(edit func(*nftables.Conn)) {
	c := r.conn()
	edit(c)
	check(r.host.t, "change nftables rules", c.Flush())
	if r.chain.Type == nftables.ChainTypeNAT {
		// A flow that is under way would keep its old translation.
		r.host.must("forget tracked flows", func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
	}
}

// Hits returns how many packets the fault has dropped.
func (f *Fault) Hits() (hits int) {
	for _, r := range f.rules {
		stored, err := r.conn().GetRules(r.chain.Table, r.chain)
		check(r.host.t, "read nftables counters", err)
		for _, e := range stored[0].Exprs {
			if c, ok := e.(*expr.Counter); ok {
				hits += int(c.Packets)
			}
		}
	}
	return hits
}

// Remove ends the fault. Hits is zero from then on.
func (f *Fault) Remove() {
	for _, r := range slices.Backward(f.rules) {
		r.change(func(c *nftables.Conn) { c.DelTable(r.chain.Table) })
	}
	f.rules = nil
}

func (p Path) drop(probability float64, above int) *Fault {
	f := new(Fault)
	for _, n := range p.senders {
		f.add(n.peer.host, filter(nftables.ChainHookIngress, n.peer.Name),
			meta(expr.MetaKeyL4PROTO, expr.CmpOpNeq, unix.IPPROTO_ICMPV6), // ARP has none, and so fails to match too
			compare(&expr.Meta{Key: expr.MetaKeyLEN, Register: 1}, expr.CmpOpGt, uint32(above)),
			chance(probability), drop)
	}
	return f
}

// RefuseSends makes each UDP send in the host fail with EPERM, with the given
// probability, as a firewall's output rule does.
func (h *Host) RefuseSends(probability float64) *Fault {
	return new(Fault).add(h, filter(nftables.ChainHookOutput, ""), isUDP, chance(probability), drop)
}

// NAT makes the host's UDP port private appear as public to everyone else, and
// drops what is still sent to private. Remove it before mapping the port anew.
func (h *Host) NAT(private, public uint16) *Fault {
	f := new(Fault)
	f.add(h, nat(nftables.ChainHookPostrouting), isUDP, portIs(srcPort, private), setPort(expr.NATTypeSourceNAT, public))
	f.add(h, nat(nftables.ChainHookPrerouting), isUDP, portIs(dstPort, public), setPort(expr.NATTypeDestNAT, private))
	return f.add(h, filter(nftables.ChainHookPrerouting, ""), isUDP, portIs(dstPort, private), drop)
}

// Redirect has what the host itself sends to one UDP port go to another.
func (h *Host) Redirect(from, to uint16) *Fault {
	return new(Fault).add(h, nat(nftables.ChainHookOutput), isUDP, portIs(dstPort, from), setPort(expr.NATTypeDestNAT, to))
}

// Masquerade makes A's leaf a NAT: A's flows leave with a port of its choosing, and the
// address of its first NIC. A spine's own address would tie the answers to that spine.
func (s *Spines) Masquerade() *Fault {
	s.LeafB.routeOverSpines(s.LeafA.NIC)
	f := new(Fault)
	for family, addr := range map[byte]netip.Addr{unix.NFPROTO_IPV4: s.LeafA.IPv4, unix.NFPROTO_IPV6: s.LeafA.IPv6} {
		f.add(s.LeafA, nat(nftables.ChainHookPostrouting), isUDP, meta(expr.MetaKeyNFPROTO, expr.CmpOpEq, family), []expr.Any{
			&expr.Immediate{Register: 1, Data: addr.AsSlice()},
			&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(family), RegAddrMin: 1, FullyRandom: true},
		})
	}
	return f
}

// filter returns a chain that sees packets before any translation.
func filter(hook *nftables.ChainHook, device string) *nftables.Chain {
	return &nftables.Chain{Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityRaw, Device: device}
}

// nat returns a chain that translates. Its priority only orders it among such chains.
func nat(hook *nftables.ChainHook) *nftables.Chain {
	return &nftables.Chain{Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: nftables.ChainPriorityNATDest}
}

var (
	isUDP = meta(expr.MetaKeyL4PROTO, expr.CmpOpEq, unix.IPPROTO_UDP)
	drop  = []expr.Any{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictDrop}}
)

func meta(key expr.MetaKey, op expr.CmpOp, with byte) []expr.Any {
	return []expr.Any{
		&expr.Meta{Key: key, Register: 1},
		&expr.Cmp{Op: op, Register: 1, Data: []byte{with}},
	}
}

// compare tests a number that load leaves in host order. The kernel compares
// byte by byte, so it is made big-endian first.
func compare(load expr.Any, op expr.CmpOp, with uint32) []expr.Any {
	return []expr.Any{
		load,
		&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 4, Size: 4},
		&expr.Cmp{Op: op, Register: 1, Data: binary.BigEndian.AppendUint32(nil, with)},
	}
}

func chance(probability float64) []expr.Any {
	const scale = 1_000_000
	random := &expr.Numgen{Register: 1, Type: unix.NFT_NG_RANDOM, Modulus: scale}
	return compare(random, expr.CmpOpLt, uint32(probability*scale))
}

// Offsets in a UDP header.
const srcPort, dstPort = 0, 2

func portIs(offset uint32, port uint16) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: 2},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)},
	}
}

func setPort(kind expr.NATType, port uint16) []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)},
		&expr.NAT{Type: kind, Family: unix.NFPROTO_INET, RegProtoMin: 1},
	}
}
