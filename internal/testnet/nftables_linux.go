package testnet

import (
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A table holds the rules of one fault in one host.
type table struct {
	host   *Host
	conn   *nftables.Conn
	nft    *nftables.Table
	chains []*nftables.Chain
	nat    bool
}

var tableCount atomic.Int64

func newTable(h *Host, family nftables.TableFamily) *table {
	conn, err := nftables.New(nftables.WithNetNSFd(int(h.ns.fd)))
	check(h.t, "open nftables", err)
	name := fmt.Sprint("fault", tableCount.Add(1))
	return &table{host: h, conn: conn, nft: conn.AddTable(&nftables.Table{Name: name, Family: family})}
}

// add adds a chain with one rule, which is the given parts in order.
func (t *table) add(chain *nftables.Chain, parts ...[]expr.Any) {
	chain.Name, chain.Table = fmt.Sprint("chain", len(t.chains)), t.nft
	t.chains = append(t.chains, t.conn.AddChain(chain))
	t.conn.AddRule(&nftables.Rule{Table: t.nft, Chain: chain, Exprs: slices.Concat(parts...)})
}

// filter returns a chain that sees packets before any translation.
func filter(hook *nftables.ChainHook, device string) *nftables.Chain {
	return &nftables.Chain{Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityRaw, Device: device}
}

func (t *table) commit() *table {
	check(t.host.t, "change nftables rules", t.conn.Flush())
	if t.nat {
		// A flow that is under way would keep its old translation.
		t.host.must("forget tracked flows", func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
	}
	return t
}

func (t *table) remove() {
	t.conn.DelTable(t.nft)
	t.commit()
}

func (t *table) hits() int {
	hits := 0
	for _, chain := range t.chains {
		rules, err := t.conn.GetRules(t.nft, chain)
		check(t.host.t, "read nftables counters", err)
		for _, rule := range rules {
			for _, e := range rule.Exprs {
				if c, ok := e.(*expr.Counter); ok {
					hits += int(c.Packets)
				}
			}
		}
	}
	return hits
}

func dropOnArrival(n *NIC, probability float64, above int) *table {
	t := newTable(n.host, nftables.TableFamilyNetdev)
	t.add(filter(nftables.ChainHookIngress, n.Name),
		protocol(expr.CmpOpNeq, unix.IPPROTO_ICMPV6), // ARP has none, and so fails to match too
		compare(&expr.Meta{Key: expr.MetaKeyLEN, Register: 1}, expr.CmpOpGt, uint32(above)),
		chance(probability), drop())
	return t.commit()
}

func dropOnOutput(h *Host, probability float64) *table {
	t := newTable(h, nftables.TableFamilyINet)
	t.add(filter(nftables.ChainHookOutput, ""), protocol(expr.CmpOpEq, unix.IPPROTO_UDP), chance(probability), drop())
	return t.commit()
}

// Offsets in a UDP header.
const srcPort, dstPort = 0, 2

func translatePort(h *Host, private, public uint16) *table {
	t := newTable(h, nftables.TableFamilyINet)
	t.nat = true
	t.add(filter(nftables.ChainHookPrerouting, ""), portIs(dstPort, private), drop())
	t.add(&nftables.Chain{Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource},
		portIs(srcPort, private), setPort(expr.NATTypeSourceNAT, public))
	t.add(&nftables.Chain{Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest},
		portIs(dstPort, public), setPort(expr.NATTypeDestNAT, private))
	return t.commit()
}

func redirectPort(h *Host, from, to uint16) *table {
	t := newTable(h, nftables.TableFamilyINet)
	t.nat = true
	t.add(&nftables.Chain{Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest},
		portIs(dstPort, from), setPort(expr.NATTypeDestNAT, to))
	return t.commit()
}

func protocol(op expr.CmpOp, number byte) []expr.Any {
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Op: op, Register: 1, Data: []byte{number}},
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

func drop() []expr.Any { return []expr.Any{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictDrop}} }

func portIs(offset uint32, port uint16) []expr.Any {
	return append(protocol(expr.CmpOpEq, unix.IPPROTO_UDP),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: 2},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)})
}

func setPort(kind expr.NATType, port uint16) []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)},
		&expr.NAT{Type: kind, Family: unix.NFPROTO_INET, RegProtoMin: 1},
	}
}
