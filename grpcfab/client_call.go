package grpcfab

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rpc"
)

// A clientCall is one call at the client.
type clientCall struct {
	exchange
	client *Client
	method string
	desc   *grpc.StreamDesc

	// The call's options set these, and change the exchange.
	contentType  string // empty for the default
	authority    string
	waitForReady bool
	credentials  credentials.PerRPCCredentials
	results      []grpc.CallOption // those that take something from the call's end

	// These are of the latest attempt, and so is the exchange's context.
	began time.Time
	to    *conn // nil until a replica has been picked
}

// isWatched reports whether something besides the caller takes note of the call.
func (c *clientCall) isWatched() bool { return c.stats != nil || c.results != nil }

func (c *Client) callUnary(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, options ...grpc.CallOption) error {
	call := clientCall{exchange: c.base, client: c, method: method, desc: unaryDesc}
	out, in := newBuffer(&requestBuffers), newBuffer(&replyBuffers)
	defer out.free()
	defer in.free()
	var result rpc.Reply
	err := call.place(ctx, options, func(options rpc.CallOptions) (err error) {
		if err := call.encode(out, request); err != nil {
			return call.endUnsent(err)
		}
		call.sent(out, request)
		result, err = c.node.CallWith(call.ctx, call.to.handle, method, out.bytes, in.bytes[:0], options)
		return err
	})
	var header metadata.MD
	if (err == nil || result.Header != nil) && call.isWatched() {
		header = call.takeHeader(result.Header)
	}
	if err == nil {
		in.bytes = result.Body
		err = call.decode(result.Body, reply)
	}
	call.finish(header, result.Trailer, err)
	return err
}

// maxAttempts bounds the repeats of a call among replicas that keep answering probes and refusing calls.
const maxAttempts = 16

// place tries a call at one replica after another, for as long as it has not run. It returns a
// status error, and leaves it to finish to report the end of the last attempt.
func (c *clientCall) place(ctx context.Context, options []grpc.CallOption, try func(rpc.CallOptions) error) error {
	if err := c.apply(options); err != nil {
		return c.endUnsent(err)
	}
	for attempt := 1; ; attempt++ {
		md, err := c.begin(ctx, attempt > 1)
		if err != nil {
			return c.endUnsent(err)
		}
		err = try(rpc.CallOptions{Metadata: md, MaxReply: max(c.maxRecv, 1)})
		if !errors.Is(err, rpc.ErrNotSent) {
			return asStatusError(err)
		}
		if !c.mayRepeat(err, attempt) {
			return c.endUnsent(err)
		}
		c.to = nil // It has sent no trailer.
		c.end(nil, asStatusError(err))
	}
}

// unsentOutcomes says how a call that has not run is counted, if not as refused.
var unsentOutcomes = map[codes.Code]observe.Outcome{codes.DeadlineExceeded: observe.Expired, codes.Canceled: observe.Canceled, codes.Unavailable: observe.Lost}

// endUnsent counts a call that has not run and will not be repeated, and returns its status.
func (c *clientCall) endUnsent(err error) error {
	err = asStatusError(err)
	outcome, took := cmp.Or(unsentOutcomes[status.Code(err)], observe.Refused), time.Since(cmp.Or(c.began, time.Now()))
	session.Count(c.client.front.Layer.Host, func(counts *observe.Counts) {
		counts.AddCall(observe.Client, observe.MethodOf(observe.Client, c.method), outcome, took)
	})
	return err
}

// mayRepeat judges a call that has not run, and the replica that it was for.
func (c *clientCall) mayRepeat(err error, attempt int) bool {
	replicas := len(c.client.replicas.up())
	switch {
	case errors.Is(err, rpc.ErrBusy):
		return attempt < replicas
	case errors.Is(err, context.DeadlineExceeded):
		if replicas > 1 && time.Since(c.began) > secondChance {
			c.to.doubt() // It has been silent for all that time.
		}
		return false
	case errors.Is(err, context.Canceled), errors.Is(err, net.ErrClosed), errors.Is(err, rpc.ErrTooLarge), errors.Is(err, rpc.ErrUnknownMethod):
		return false
	}
	c.to.doubt()
	return attempt < maxAttempts+replicas
}

// begin starts an attempt, picks its replica, and returns its metadata.
func (c *clientCall) begin(ctx context.Context, isRepeat bool) (md rpc.Metadata, err error) {
	c.ctx = ctx
	if c.stats != nil || len(c.client.replicas.up()) > 1 {
		c.began = time.Now()
	}
	if c.stats != nil {
		c.tag(&stats.RPCTagInfo{FullMethodName: c.method, FailFast: !c.waitForReady})
		c.tell(&stats.Begin{
			Client: true, BeginTime: c.began, FailFast: !c.waitForReady, IsTransparentRetryAttempt: isRepeat,
			IsClientStream: c.desc.ClientStreams, IsServerStream: c.desc.ServerStreams,
		})
	}
	if c.to, err = c.pick(); err != nil {
		return nil, err
	}
	if md, err = c.metadata(); err != nil || c.stats == nil {
		return md, err
	}
	header, _ := metadata.FromOutgoingContext(c.ctx)
	c.ctx = peer.NewContext(c.ctx, c.to.peer)
	c.tell(&stats.OutHeader{
		Client: true, FullMethod: c.method, Authority: md[keyAuthority][0], RemoteAddr: c.to.peer.Addr, LocalAddr: c.to.peer.LocalAddr,
		Header: metadata.Join(header, metadata.Pairs(keyUserAgent, userAgent)), Compression: cmp.Or(md[keyEncoding]...),
	})
	return md, nil
}

func (c *clientCall) metadata() (rpc.Metadata, error) {
	outgoing, _ := metadata.FromOutgoingContext(c.ctx)
	creds := c.client.credentials
	if c.credentials != nil {
		creds = append(slices.Clip(creds), c.credentials)
	}
	if len(outgoing)+len(creds) == 0 && c.contentType == "" && c.authority == "" && c.compressor == nil {
		return c.client.own, nil
	}
	authority := cmp.Or(c.authority, c.client.own[keyAuthority][0])
	for _, cred := range creds {
		more, err := c.ask(cred, authority)
		if err != nil {
			return nil, err
		}
		outgoing = metadata.Join(metadata.New(more), outgoing)
	}
	md, err := sendable(outgoing)
	if err != nil {
		return nil, err
	}
	maps.Copy(md, c.client.own)
	md[keyAuthority] = []string{authority}
	if validator, ok := c.to.peer.AuthInfo.(credentials.AuthorityValidator); ok && c.authority != "" {
		if err := validator.ValidateAuthority(authority); err != nil {
			return nil, status.Errorf(codes.Unavailable, "grpcfab: the server is not %q: %v", authority, err)
		}
	}
	if c.contentType != "" {
		md[keyContentType] = []string{c.contentType}
	}
	if c.compressor != nil {
		md[keyEncoding] = []string{c.compressor.Name()}
	}
	return md, nil
}

// ask returns what credentials add to the call's metadata.
func (c *clientCall) ask(cred credentials.PerRPCCredentials, authority string) (map[string]string, error) {
	if cred.RequireTransportSecurity() && !c.client.isPrivate() {
		return nil, status.Error(codes.Unauthenticated, "grpcfab: "+errInsecure.Error())
	}
	ctx := credentials.NewContextWithRequestInfo(c.ctx, credentials.RequestInfo{Method: c.method, AuthInfo: c.to.peer.AuthInfo})
	service := c.method[:max(strings.LastIndex(c.method, "/"), 0)]
	md, err := cred.GetRequestMetadata(ctx, "https://"+strings.TrimSuffix(authority, ":443")+service)
	if _, isStatus := status.FromError(err); !isStatus {
		return nil, status.Errorf(codes.Unauthenticated, "grpcfab: the call's credentials failed: %v", err)
	}
	return md, err
}

// takeHeader returns the server's header as programs see it, and reports it.
func (c *clientCall) takeHeader(md rpc.Metadata) metadata.MD {
	header := received(md, keyContentType, cmp.Or(c.contentType, contentType))
	if c.stats != nil {
		c.tell(&stats.InHeader{Client: true, Header: header.Copy()})
	}
	return header
}

// end reports the end of an attempt, if one has begun.
func (c *clientCall) end(trailer rpc.Metadata, err error) {
	if c.stats == nil || c.ctx == nil {
		return
	}
	md := received(trailer)
	if c.to != nil {
		c.tell(&stats.InTrailer{Client: true, Trailer: md})
	}
	c.tell(&stats.End{Client: true, BeginTime: c.began, EndTime: time.Now(), Trailer: md, Error: err})
}
