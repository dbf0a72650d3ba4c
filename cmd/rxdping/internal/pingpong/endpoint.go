package pingpong

import (
	"context"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// tag is the one that fi_pingpong uses.
const tag = 1234

// An endpoint talks to one peer, and completes everything on one queue.
type endpoint interface {
	LocalAddr() netip.AddrPort
	Close() error
	AV() *av.Vector
	postSend(av.Addr, []byte) error
	postRecv([]byte) error
	// drain gives the last send a chance to arrive.
	drain(context.Context)
}

func open(o *Options, local netip.AddrPort, q *cq.Queue) (endpoint, error) {
	if o.Mode == Datagram {
		ep, err := udpx.Open(udpx.Config{Addr: local.String(), TxCQ: q, RxCQ: q, Driver: o.Driver})
		if err != nil {
			return nil, err
		}
		return &datagrams{ep}, nil
	}
	ep, err := rxd.Open(rxd.Config{
		Addr: local.String(), TxCQ: q, RxCQ: q, Driver: o.Driver, Wire: rxd.Libfabric, PeerTimeout: o.Timeout,
	})
	if err != nil {
		return nil, err
	}
	m := &messages{Endpoint: ep}
	if o.Mode == Tagged {
		m.flags, m.tag = rxd.Tagged, tag
	}
	return m, nil
}

type datagrams struct{ *udpx.Endpoint }

func (d *datagrams) postSend(to av.Addr, b []byte) error {
	_, err := d.PostSend(udpx.Msg{Peer: to, Buf: b})
	return err
}

func (d *datagrams) postRecv(b []byte) error {
	_, err := d.PostRecv(udpx.Msg{Buf: b})
	return err
}

// drain has nothing to wait for: a datagram has left once it is posted.
func (*datagrams) drain(context.Context) {}

type messages struct {
	*rxd.Endpoint
	flags rxd.Flags
	tag   uint64
}

func (m *messages) postSend(to av.Addr, b []byte) error {
	_, err := m.Post(rxd.Op{Kind: rxd.OpSend, Flags: m.flags, Tag: m.tag, Peer: to, Buf: b})
	return err
}

// postRecv sends nothing itself, so that the ack leaves with the next send.
func (m *messages) postRecv(b []byte) error {
	_, err := m.Post(rxd.Op{Kind: rxd.OpRecv, Flags: m.flags | rxd.More, Tag: m.tag, Buf: b})
	return err
}

func (m *messages) drain(ctx context.Context) { _ = m.Shutdown(ctx) }
