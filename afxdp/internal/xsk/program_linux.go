package xsk

import (
	"encoding/binary"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"

	"github.com/udpfab/udpfab/internal/frame"
)

const (
	xdpPass = 2

	// Offsets in struct xdp_md.
	ctxData    = 0
	ctxDataEnd = 4
	ctxIfindex = 12
	ctxQueue   = 16

	// The program builds a key at keyAt on its stack. Below it is room for a
	// copy of a multi-buffer frame's headers. The copy starts two bytes in,
	// which aligns the IP header as the verifier demands of the stack.
	keyAt     = -24
	keyPortAt = keyAt + 16
	copyLen   = frame.MaxHeaders
	roomAt    = keyAt - (2+copyLen+7)&^7
	copyAt    = roomAt + 2

	// Offsets in a rule.
	ruleContextAt = 0
	rulePorts     = 2

	ipAt   = frame.EthernetLen
	udpLen = frame.UDPLen

	// maxContextAt keeps an offset within what the verifier lets a packet have.
	maxContextAt = 1 << 14
)

// The program's registers. Those from R6 up survive a call.
const (
	ctx   = asm.R6
	data  = asm.R7 // the headers; it moves on past a VLAN tag, and later to UDP's header
	vlan  = asm.R9 // until the key is built
	found = asm.R9 // after that: the rule for the key
	tmp   = asm.R4
	acc   = asm.R5

	end     = asm.R8 // where the frame ends, if it is read in place
	skipped = asm.R8 // how far data has moved, if it points at a copy
)

// program returns the filter's instructions. It never subtracts pointers, which a
// verifier allows only with CAP_PERFMON. For the same reason it writes the stack in
// whole words: Linux 6.1 takes a narrower store for an attempt to corrupt a pointer.
func program(cfg Config, rules, sockets *ebpf.Map) asm.Instructions {
	b := builder{Config: cfg}
	b.checkArrival()
	b.findHeaders()
	b.readEthernet()
	b.readIPv4()
	b.readIPv6()
	b.findPort(rules)
	b.redirect(sockets)
	b.emit(asm.Mov.Imm(asm.R0, xdpPass).WithSymbol("pass"))
	b.emit(asm.Return())
	return b.code
}

// A builder writes the program, part by part.
type builder struct {
	Config
	code  asm.Instructions
	label string // for the next instruction
}

func (b *builder) emit(ins asm.Instruction) {
	if b.label != "" {
		ins, b.label = ins.WithSymbol(b.label), ""
	}
	b.code = append(b.code, ins)
}

// checkArrival passes a frame from a device or queue that has no socket of ours.
// The kernel would drop it if it were redirected. That happens where a driver
// hands the program down to other devices, or adds queues later.
func (b *builder) checkArrival() {
	b.emit(asm.Mov.Reg(ctx, asm.R1))
	b.emit(asm.LoadMem(tmp, ctx, ctxIfindex, asm.Word))
	b.emit(asm.JNE.Imm(tmp, int32(b.Ifindex), "pass"))
	b.emit(asm.LoadMem(tmp, ctx, ctxQueue, asm.Word))
	b.emit(asm.JGE.Imm(tmp, int32(b.Queues), "pass"))
}

// findHeaders points data at the frame's headers. It copies those of a
// multi-buffer frame, because some drivers leave the first buffer empty.
func (b *builder) findHeaders() {
	if !b.MultiBuffer {
		b.emit(asm.LoadMem(data, ctx, ctxData, asm.Word))
		b.emit(asm.LoadMem(end, ctx, ctxDataEnd, asm.Word))
		return
	}
	b.emit(asm.Mov.Imm(skipped, 0))
	for at := int16(roomAt); at < keyAt; at += 8 {
		b.emit(asm.StoreMem(asm.RFP, at, skipped, asm.DWord))
	}
	b.emit(asm.Mov.Reg(asm.R1, ctx))
	b.emit(asm.FnXdpGetBuffLen.Call())
	b.emit(asm.Mov.Reg(asm.R4, asm.R0))
	b.emit(asm.JLT.Imm(asm.R4, ipAt+frame.IPv4Len+udpLen, "pass"))
	b.emit(asm.JLE.Imm(asm.R4, copyLen, "copy"))
	b.emit(asm.Mov.Imm(asm.R4, copyLen))
	b.emit(asm.Mov.Imm(asm.R2, 0).WithSymbol("copy"))
	b.copyBytes()
	b.emit(asm.Mov.Reg(data, asm.RFP))
	b.emit(asm.Add.Imm(data, copyAt))
}

// copyBytes copies R4 bytes from offset R2 of the frame to copyAt, and passes a
// frame that lacks them.
func (b *builder) copyBytes() {
	b.emit(asm.Mov.Reg(asm.R1, ctx))
	b.emit(asm.Mov.Reg(asm.R3, asm.RFP))
	b.emit(asm.Add.Imm(asm.R3, copyAt))
	b.emit(asm.FnXdpLoadBytes.Call())
	b.emit(asm.JNE.Imm(asm.R0, 0, "pass"))
}

// readEthernet notes the VLAN, and goes on to the code for the IP version.
func (b *builder) readEthernet() {
	const typeAt, idMask = 12, 0xfff
	b.need(frame.EthernetLen + frame.TagLen)
	b.emit(asm.Mov.Imm(vlan, 0))
	b.emit(asm.LoadMem(acc, data, typeAt, asm.Half))
	b.emit(asm.JEq.Imm(acc, wire16(frame.TypeVLAN), "tagged"))
	b.emit(asm.JNE.Imm(acc, wire16(frame.TypeQinQ), "type"))

	b.emit(asm.LoadMem(vlan, data, typeAt+2, asm.Half).WithSymbol("tagged"))
	b.emit(asm.And.Imm(vlan, wire16(idMask)))
	b.emit(asm.LSh.Imm(vlan, 16))
	b.emit(asm.LoadMem(acc, data, typeAt+frame.TagLen, asm.Half))
	b.advance(frame.TagLen)

	b.emit(asm.JEq.Imm(acc, wire16(frame.TypeIPv6), "ipv6").WithSymbol("type"))
	b.emit(asm.JNE.Imm(acc, wire16(frame.TypeIPv4), "pass"))
}

func (b *builder) readIPv4() {
	b.need(ipAt + frame.IPv4Len + udpLen)
	b.emit(asm.LoadMem(tmp, data, ipAt, asm.Byte))
	b.emit(asm.JNE.Imm(tmp, frame.PlainIPv4, "pass"))
	b.emit(asm.LoadMem(tmp, data, ipAt+9, asm.Byte))
	b.emit(asm.JNE.Imm(tmp, frame.ProtoUDP, "pass"))
	b.emit(asm.LoadMem(tmp, data, ipAt+6, asm.Half))
	b.emit(asm.JSet.Imm(tmp, wire16(frame.FragmentMask), "pass"))
	b.emit(asm.Mov.Imm(acc, 0))
	b.emit(asm.StoreMem(asm.RFP, keyAt, acc, asm.DWord))
	b.emit(asm.Mov.Imm32(acc, int32(binary.NativeEndian.Uint32([]byte{0, 0, 0xff, 0xff})))) // the prefix of an IPv4-mapped address
	b.storePair(keyAt+8, ipAt+16)
	b.readUDP("ipv4 finished", ipAt+12, ipAt+frame.IPv4Len, ipAt+4, ipAt+8)
}

func (b *builder) readIPv6() {
	b.label = "ipv6"
	b.need(ipAt + frame.IPv6Len + udpLen)
	b.emit(asm.LoadMem(tmp, data, ipAt+6, asm.Byte))
	b.emit(asm.JNE.Imm(tmp, frame.ProtoUDP, "pass"))
	for i := int16(0); i < 16; i += 8 {
		b.emit(asm.LoadMem(acc, data, ipAt+24+i, asm.Word))
		b.storePair(keyAt+i, ipAt+28+i)
	}
	b.readUDP("ipv6 finished", ipAt+8, ipAt+frame.IPv6Len, ipAt+2, ipAt+7)
}

// readUDP completes the key from the UDP header at udpAt and goes on to the
// lookup, unless the kernel must have the datagram. The IP addresses lie between
// addrsAt and udpAt, and the fields at markAt and hopsAt may say frame.Finished.
func (b *builder) readUDP(label string, addrsAt, udpAt, markAt, hopsAt int16) {
	b.emit(asm.LoadMem(tmp, data, udpAt+2, asm.Half))
	b.emit(asm.Or.Reg(tmp, vlan))
	b.emit(asm.StoreMem(asm.RFP, keyPortAt, tmp, asm.DWord))

	b.emit(asm.LoadMem(acc, data, udpAt+4, asm.Half))
	b.emit(asm.Mov.Reg(tmp, acc))
	b.emit(asm.HostTo(asm.BE, tmp, asm.Half))
	b.emit(asm.JGT.Imm(tmp, int32(b.MaxFrame)-frame.TagLen-int32(udpAt), "pass"))
	if !b.ZeroCopy && !b.TakesUnfinished {
		unmarked := label + " unmarked"
		b.emit(asm.LoadMem(tmp, data, hopsAt, asm.Byte))
		b.emit(asm.JLE.Imm(tmp, frame.FinishedHops, unmarked))
		b.emit(asm.LoadMem(tmp, data, markAt, asm.Half))
		b.emit(asm.JEq.Imm(tmp, wire16(frame.Finished), label))
		// Sum the pseudo-header, starting from the length in acc.
		b.emit(asm.Add.Imm(acc, wire16(frame.ProtoUDP)).WithSymbol(unmarked))
		for at := addrsAt; at < udpAt; at += 4 {
			b.emit(asm.LoadMem(tmp, data, at, asm.Word))
			b.emit(asm.Add.Reg(acc, tmp))
		}
		for range 3 { // folds 36 bits to 16
			b.emit(asm.Mov.Reg(tmp, acc))
			b.emit(asm.RSh.Imm(tmp, 16))
			b.emit(asm.And.Imm(acc, 0xffff))
			b.emit(asm.Add.Reg(acc, tmp))
		}
		b.emit(asm.LoadMem(tmp, data, udpAt+6, asm.Half))
		b.emit(asm.JEq.Reg(tmp, acc, "pass"))
	}
	b.label = label
	b.advance(int32(udpAt))
	b.emit(asm.Ja.Label("lookup"))
}

// findPort looks the key up, and leaves in R2 the port of the datagram's context.
func (b *builder) findPort(rules *ebpf.Map) {
	const contextAt, port = asm.R3, asm.R2
	b.emit(asm.LoadMapPtr(asm.R1, rules.FD()).WithSymbol("lookup"))
	b.emit(asm.Mov.Reg(asm.R2, asm.RFP))
	b.emit(asm.Add.Imm(asm.R2, keyAt))
	b.emit(asm.FnMapLookupElem.Call())
	b.emit(asm.JEq.Imm(asm.R0, 0, "pass"))
	b.emit(asm.Mov.Reg(found, asm.R0))

	b.emit(asm.LoadMem(port, found, rulePorts, asm.Half))
	b.emit(asm.LoadMem(contextAt, found, ruleContextAt, asm.Half))
	b.emit(asm.JEq.Imm(contextAt, 0, "chosen"))
	// A datagram that is too short to name a context is for number 0.
	b.emit(asm.LoadMem(tmp, data, 4, asm.Half))
	b.emit(asm.HostTo(asm.BE, tmp, asm.Half))
	b.emit(asm.JGE.Reg(contextAt, tmp, "chosen"))
	b.emit(asm.JGE.Imm(contextAt, maxContextAt, "pass"))
	b.loadByte(contextAt)
	b.emit(asm.LSh.Imm(tmp, 1))
	b.emit(asm.Add.Reg(found, tmp))
	b.emit(asm.LoadMem(port, found, rulePorts, asm.Half))
	b.emit(asm.JEq.Imm(port, noPort, "pass").WithSymbol("chosen"))
}

// loadByte loads into tmp the byte of the frame that lies offset beyond data.
func (b *builder) loadByte(offset asm.Register) {
	if b.MultiBuffer {
		b.emit(asm.Mov.Reg(asm.R2, skipped))
		b.emit(asm.Add.Reg(asm.R2, offset))
		b.emit(asm.Mov.Imm(asm.R4, 1))
		b.copyBytes()
		b.emit(asm.LoadMem(tmp, asm.RFP, copyAt, asm.Byte))
	} else {
		b.emit(asm.Add.Reg(data, offset))
		b.need(1)
		b.emit(asm.LoadMem(tmp, data, 0, asm.Byte))
	}
}

// redirect ends the program with the socket, on this queue, of the port in R2.
func (b *builder) redirect(sockets *ebpf.Map) {
	b.emit(asm.Mul.Imm(asm.R2, int32(b.Queues)))
	b.emit(asm.LoadMem(tmp, ctx, ctxQueue, asm.Word))
	b.emit(asm.Add.Reg(asm.R2, tmp))
	b.emit(asm.LoadMapPtr(asm.R1, sockets.FD()))
	b.emit(asm.Mov.Imm(asm.R3, xdpPass)) // the verdict if there is no such socket
	b.emit(asm.FnRedirectMap.Call())
	b.emit(asm.Return())
}

// storePair writes a word of the key: acc above, and four bytes of the frame below.
func (b *builder) storePair(to, from int16) {
	b.emit(asm.LSh.Imm(acc, 32))
	b.emit(asm.LoadMem(tmp, data, from, asm.Word))
	b.emit(asm.Or.Reg(acc, tmp))
	b.emit(asm.StoreMem(asm.RFP, to, acc, asm.DWord))
}

// advance moves data on by n bytes.
func (b *builder) advance(n int32) {
	b.emit(asm.Add.Imm(data, n))
	if b.MultiBuffer {
		b.emit(asm.Add.Imm(skipped, n))
	}
}

// need passes the frame unless it has n bytes at data. A copy needs no check,
// since it is padded with zeros.
func (b *builder) need(n int32) {
	if !b.MultiBuffer {
		b.emit(asm.Mov.Reg(tmp, data))
		b.emit(asm.Add.Imm(tmp, n))
		b.emit(asm.JGT.Reg(tmp, end, "pass"))
	}
}

// wire16 returns what a load yields where v is stored in network byte order.
func wire16(v uint16) int32 {
	return int32(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, v)))
}
