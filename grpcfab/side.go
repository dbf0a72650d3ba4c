package grpcfab

import (
	"cmp"
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// A side is what a client and a server have in common: a node, whose sessions they
// show as grpc-go shows its connections.
type side struct {
	base  exchange // what each call starts from
	cfg   rxd.Config
	front session.Frontend
	node  *rpc.Node
	conns sync.Map // for each *rpc.Session, a func() context.Context
}

// mostCalls is the highest rpc.MaxCallsPerPeer. gRPC has no such limit.
const mostCalls = 16384

// openNode lets calls outlast a pause or an outage, as they do on TCP.
func (s *side) openNode(limits ...rpc.Option) (err error) {
	s.cfg.PeerTimeout = cmp.Or(s.cfg.PeerTimeout, 2*time.Minute)
	s.front.Driver = s.cfg.Driver
	s.front.UnknownCode = uint32(codes.Unimplemented)
	cfg := s.cfg
	cfg.Driver = &s.front
	s.node, err = rpc.Open(cfg, slices.Insert(limits, 0, rpc.MaxCallsPerPeer(mostCalls))...)
	return err
}

func (s *side) isPrivate() bool { return s.cfg.TLS != nil || s.cfg.Secret != nil }

// connOf returns a context with the session's peer, and the other values that its calls share.
func (s *side) connOf(over *rpc.Session) context.Context {
	conn, ok := s.conns.Load(over)
	if !ok {
		conn, _ = s.conns.LoadOrStore(over, sync.OnceValue(func() context.Context { return s.beginConn(over) }))
	}
	return conn.(func() context.Context)()
}

// beginConn tells the stats handlers of a session, and later of its end.
func (s *side) beginConn(over *rpc.Session) context.Context {
	p := s.peerOf(over)
	ctx := peer.NewContext(context.Background(), p)
	for _, h := range s.base.stats {
		ctx = h.TagConn(ctx, &stats.ConnTagInfo{RemoteAddr: p.Addr, LocalAddr: p.LocalAddr})
	}
	for _, h := range s.base.stats {
		h.HandleConn(ctx, &stats.ConnBegin{Client: s.base.isClient})
		context.AfterFunc(over.Context(), func() { h.HandleConn(ctx, &stats.ConnEnd{Client: s.base.isClient}) })
	}
	context.AfterFunc(over.Context(), func() { s.conns.Delete(over) })
	return peer.NewContext(ctx, p) // A handler may have dropped it.
}

// peerOf describes the other end of a session. Its addresses are of the type that programs expect of gRPC.
func (s *side) peerOf(over *rpc.Session) *peer.Peer {
	local, remote := over.Addrs()
	p := &peer.Peer{Addr: net.TCPAddrFromAddrPort(remote), LocalAddr: net.TCPAddrFromAddrPort(local)}
	private := credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}
	switch state := over.TLS(); {
	case state != nil:
		info := credentials.TLSInfo{State: *state, CommonAuthInfo: private}
		if uris := state.PeerCertificates[0].URIs; len(uris) == 1 && uris[0].Scheme == "spiffe" {
			info.SPIFFEID = uris[0]
		}
		p.AuthInfo = info
	case s.isPrivate():
		p.AuthInfo = authInfo{"secret", private}
	default:
		p.AuthInfo = authInfo{"insecure", credentials.CommonAuthInfo{SecurityLevel: credentials.NoSecurity}}
	}
	return p
}

type authInfo struct {
	kind string
	credentials.CommonAuthInfo
}

func (a authInfo) AuthType() string { return a.kind }
