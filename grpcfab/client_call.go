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

	"github.com/udpfab/udpfab/rpc"
)

// A clientCall is one call at the client.
type clientCall struct {
	callSettings
	client *Client
	method string
	desc   *grpc.StreamDesc

	// These are of the latest attempt.
	ctx   context.Context
	began time.Time
	to    *conn // nil until a replica has been picked
}

func (c *Client) newCall(desc *grpc.StreamDesc, method string, options []grpc.CallOption) (call clientCall, err error) {
	call = clientCall{callSettings: callSettings{format: c.format}, client: c, method: method, desc: desc}
	err = call.apply(options)
	return call, err
}

func (c *Client) callUnary(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, options ...grpc.CallOption) error {
	call, err := c.newCall(unaryDesc, method, options)
	out, in := newBuffer(&requestBuffers), newBuffer(&replyBuffers)
	defer out.free()
	defer in.free()
	var n size
	if err == nil {
		n, err = call.format.encode(&out.bytes, request)
	}
	if err != nil {
		call.report(nil, nil, nil, err)
		return err
	}
	var result rpc.Reply
	err = call.place(ctx, func(options rpc.CallOptions) (err error) {
		c.stats.sent(call.ctx, true, request, n)
		result, err = c.node.CallWith(call.ctx, call.to.handle, method, out.bytes, in.bytes[:0], options)
		return err
	})
	var header metadata.MD
	if (err == nil || result.Header != nil) && (c.stats != nil || call.results != nil) {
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
func (c *clientCall) place(ctx context.Context, try func(rpc.CallOptions) error) error {
	for attempt := 1; ; attempt++ {
		c.begin(ctx, attempt > 1)
		md, err := c.prepare()
		if err != nil {
			return asStatusError(err)
		}
		hasOthers := len(*c.client.replicas.up.Load()) > 1
		err = try(rpc.CallOptions{Metadata: md, MaxReply: max(c.format.maxRecv, 1), Once: true, Impatient: hasOthers})
		if err == nil {
			return nil
		}
		if !errors.Is(err, rpc.ErrNotSent) || !c.mayRepeat(err, attempt) {
			return asStatusError(err)
		}
		c.end(nil, asStatusError(err))
	}
}

// mayRepeat judges a call that has not run, and the replica that it was for.
func (c *clientCall) mayRepeat(err error, attempt int) bool {
	replicas := len(*c.client.replicas.up.Load())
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

func (c *clientCall) begin(ctx context.Context, isRepeat bool) {
	c.ctx = ctx
	c.to = nil
	hs := c.client.stats
	if hs != nil || len(*c.client.replicas.up.Load()) > 1 {
		c.began = time.Now()
	}
	if hs != nil {
		c.ctx = hs.tag(ctx, &stats.RPCTagInfo{FullMethodName: c.method, FailFast: !c.waitForReady})
		hs.tell(c.ctx, &stats.Begin{
			Client: true, BeginTime: c.began, FailFast: !c.waitForReady, IsTransparentRetryAttempt: isRepeat,
			IsClientStream: c.desc.ClientStreams, IsServerStream: c.desc.ServerStreams,
		})
	}
}

// prepare picks the attempt's replica, and returns its metadata.
func (c *clientCall) prepare() (md rpc.Metadata, err error) {
	if err := c.ctx.Err(); err != nil {
		return nil, err
	}
	if c.to, err = c.client.pick(c.ctx, c.waitForReady); err != nil {
		return nil, err
	}
	if md, err = c.metadata(); err != nil {
		return nil, err
	}
	if hs := c.client.stats; hs != nil {
		header, _ := metadata.FromOutgoingContext(c.ctx)
		event := &stats.OutHeader{
			Client: true, FullMethod: c.method, Authority: md[keyAuthority][0], RemoteAddr: c.to.peer.Addr, LocalAddr: c.to.peer.LocalAddr,
			Header: metadata.Join(header, metadata.Pairs(keyUserAgent, userAgent)),
		}
		if c.format.compressor != nil {
			event.Compression = c.format.compressor.Name()
		}
		c.ctx = peer.NewContext(c.ctx, c.to.peer)
		hs.tell(c.ctx, event)
	}
	return md, nil
}

func (c *clientCall) metadata() (rpc.Metadata, error) {
	outgoing, _ := metadata.FromOutgoingContext(c.ctx)
	creds := c.client.credentials
	if c.credentials != nil {
		creds = append(slices.Clip(creds), c.credentials)
	}
	if len(outgoing)+len(creds) == 0 && c.subtype == "" && c.authority == "" && c.format.compressor == nil {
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
	if c.authority != "" {
		if err := c.checkAuthority(); err != nil {
			return nil, status.Errorf(codes.Unavailable, "grpcfab: the server is not %q: %v", c.authority, err)
		}
		md[keyAuthority] = []string{c.authority}
	}
	if c.subtype != "" {
		md[keyContentType] = []string{contentTypeOf(c.subtype)}
	}
	if c.format.compressor != nil {
		md[keyEncoding] = []string{c.format.compressor.Name()}
	}
	return md, nil
}

func (c *clientCall) checkAuthority() error {
	if validator, ok := c.to.peer.AuthInfo.(credentials.AuthorityValidator); ok {
		return validator.ValidateAuthority(c.authority)
	}
	return nil
}

// ask returns what credentials add to the call's metadata.
func (c *clientCall) ask(cred credentials.PerRPCCredentials, authority string) (map[string]string, error) {
	if cred.RequireTransportSecurity() && !isPrivate(&c.client.cfg) {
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
	header := received(md, keyContentType, contentTypeOf(c.subtype))
	if hs := c.client.stats; hs != nil {
		hs.tell(c.ctx, &stats.InHeader{Client: true, Header: header.Copy()})
	}
	return header
}

func (c *clientCall) decode(b []byte, message any) error {
	n, err := c.format.decode(b, message)
	if err == nil {
		c.client.stats.received(c.ctx, true, message, n)
	}
	return err
}

// finish reports the end of the last attempt, and of the call.
func (c *clientCall) finish(header metadata.MD, trailer rpc.Metadata, err error) {
	if c.client.stats == nil && c.results == nil {
		return
	}
	var from *peer.Peer
	if c.to != nil {
		from = c.to.peer
	}
	c.end(received(trailer), err)
	c.report(from, header, received(trailer), err)
}

func (c *clientCall) end(trailer metadata.MD, err error) {
	hs := c.client.stats
	if hs == nil {
		return
	}
	if c.to != nil && trailer != nil {
		hs.tell(c.ctx, &stats.InTrailer{Client: true, Trailer: trailer})
	}
	hs.tell(c.ctx, &stats.End{Client: true, BeginTime: c.began, EndTime: time.Now(), Trailer: trailer, Error: err})
}
