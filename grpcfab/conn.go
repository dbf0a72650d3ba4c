package grpcfab

import (
	"cmp"
	"context"
	"net"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// This file shows a session as grpc-go shows a connection, to programs and to stats handlers.

// peerOf describes the other end of a session. Its addresses are of the type that programs expect of gRPC.
func peerOf(s *rpc.Session, cfg *rxd.Config) *peer.Peer {
	local, remote := s.Addrs()
	p := &peer.Peer{Addr: net.TCPAddrFromAddrPort(remote), LocalAddr: net.TCPAddrFromAddrPort(local)}
	private := credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}
	switch state := s.TLS(); {
	case state != nil:
		info := credentials.TLSInfo{State: *state, CommonAuthInfo: private}
		if uris := state.PeerCertificates[0].URIs; len(uris) == 1 && uris[0].Scheme == "spiffe" {
			info.SPIFFEID = uris[0]
		}
		p.AuthInfo = info
	case isPrivate(cfg):
		p.AuthInfo = authInfo{"secret", private}
	default:
		p.AuthInfo = authInfo{"insecure", credentials.CommonAuthInfo{SecurityLevel: credentials.NoSecurity}}
	}
	return p
}

// withDefaults lets calls outlast a pause or an outage, as they do on TCP.
func withDefaults(cfg rxd.Config) rxd.Config {
	cfg.PeerTimeout = cmp.Or(cfg.PeerTimeout, 2*time.Minute)
	return cfg
}

func isPrivate(cfg *rxd.Config) bool { return cfg.TLS != nil || cfg.Secret != nil }

type authInfo struct {
	kind string
	credentials.CommonAuthInfo
}

func (a authInfo) AuthType() string { return a.kind }

// beginConn returns the context of a connection, and the function that reports its end.
func (x *exchange) beginConn(p *peer.Peer) (ctx context.Context, end func()) {
	ctx = peer.NewContext(context.Background(), p)
	for _, h := range x.stats {
		ctx = h.TagConn(ctx, &stats.ConnTagInfo{RemoteAddr: p.Addr, LocalAddr: p.LocalAddr})
	}
	tell := func(event stats.ConnStats) {
		for _, h := range x.stats {
			h.HandleConn(ctx, event)
		}
	}
	tell(&stats.ConnBegin{Client: x.isClient})
	return ctx, func() { tell(&stats.ConnEnd{Client: x.isClient}) }
}
