package pingpong

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// A control is the TCP connection between the two ends. fi_pingpong takes each
// item with a single read, so each is written in one piece.
type control struct {
	conn   net.Conn
	server bool
}

func connect(ctx context.Context, o *Options) (*control, error) {
	network := "tcp4"
	if o.IPv6 || o.Bind.Unmap().Is6() {
		network = "tcp6"
	}
	local := &net.TCPAddr{IP: o.Bind.AsSlice(), Zone: o.Bind.Zone()}
	if o.Server.IsValid() {
		d := net.Dialer{Timeout: o.Timeout, LocalAddr: local}
		conn, err := d.DialContext(ctx, network, netip.AddrPortFrom(o.Server, uint16(o.Port)).String())
		if err != nil {
			return nil, fmt.Errorf("reach the server: %w", err)
		}
		return &control{conn: conn}, nil
	}

	local.Port = o.Port
	l, err := net.ListenTCP(network, local)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	defer context.AfterFunc(ctx, func() { l.Close() })()
	o.Listening(addrPort(l.Addr()))
	conn, err := l.Accept()
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return &control{conn: conn, server: true}, nil
}

func addrPort(a net.Addr) netip.AddrPort {
	p := a.(interface{ AddrPort() netip.AddrPort }).AddrPort()
	return netip.AddrPortFrom(p.Addr().Unmap(), p.Port())
}

func (c *control) read(n int) ([]byte, error) {
	b := make([]byte, n)
	_, err := io.ReadFull(c.conn, b)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the other end closed the control connection")
	}
	return b, err
}

// libfabric's numbers for the formats of a name.
const formatIPv4, formatIPv6 = 2, 3

func (c *control) sendName(a netip.AddrPort) error {
	name, format := fiwire.AppendName(nil, a), uint32(formatIPv4)
	if a.Addr().Is6() {
		format = formatIPv6
	}
	b := binary.BigEndian.AppendUint32(nil, uint32(len(name)))
	_, err := c.conn.Write(append(binary.LittleEndian.AppendUint32(b, format), name...))
	return err
}

func (c *control) receiveName() (netip.AddrPort, error) {
	const maxName = 128
	head, err := c.read(8)
	if err != nil {
		return netip.AddrPort{}, err
	}
	n := binary.BigEndian.Uint32(head)
	if n > maxName {
		return netip.AddrPort{}, fmt.Errorf("the other end is not fi_pingpong: it began with %q", head)
	}
	name, err := c.read(int(n))
	if err != nil {
		return netip.AddrPort{}, err
	}
	a, err := fiwire.ParseName(name)
	if err != nil {
		return a, fmt.Errorf("the other end's name, %x, is not a UDP address: is its provider udp or udp;ofi_rxd?", name)
	}
	if a.Addr().IsLinkLocalUnicast() {
		zone := addrPort(c.conn.LocalAddr()).Addr().Zone()
		a = netip.AddrPortFrom(a.Addr().WithZone(zone), a.Port())
	}
	return a, nil
}

// converse has the client ask a question, and the server answer it. Each end knows
// what the other must say. Text ends at a NUL, whatever follows it.
func (c *control) converse(question, answer string) error {
	want := question
	if !c.server {
		want = answer
		if _, err := io.WriteString(c.conn, question); err != nil {
			return err
		}
	}
	got, err := c.read(len(want))
	if err != nil {
		return err
	}
	want, _, _ = strings.Cut(want, "\x00")
	if text, _, _ := strings.Cut(string(got), "\x00"); text != want {
		return fmt.Errorf("the other end sent %q on the control connection, not %q: both ends need the same sizes and iterations", text, want)
	}
	if c.server {
		_, err = io.WriteString(c.conn, answer)
	}
	return err
}

// sync starts a size.
func (c *control) sync() error { return c.converse("q\x00", "a\x00") }

// MaxIterations is what fits in a count, which is decimal text in a field of countLen.
const MaxIterations, countLen = 999_999_999, 10

// compareCounts ends a size, of which this end received n messages.
func (c *control) compareCounts(n int) error {
	field := make([]byte, countLen)
	copy(field, strconv.Itoa(n))
	return c.converse(string(field), "cnt ok\x00")
}
