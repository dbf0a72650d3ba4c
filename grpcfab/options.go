package grpcfab

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/rpc"
)

// A ServerOption is an option of NewServer. Each does what its namesake in package grpc does.
type ServerOption func(*Server)

// UnaryInterceptor sets the outermost interceptor of unary calls.
func UnaryInterceptor(i grpc.UnaryServerInterceptor) ServerOption {
	return func(s *Server) { s.unary = slices.Insert(s.unary, 0, i) }
}

// ChainUnaryInterceptor adds interceptors of unary calls, the outermost first.
func ChainUnaryInterceptor(is ...grpc.UnaryServerInterceptor) ServerOption {
	return func(s *Server) { s.unary = append(s.unary, is...) }
}

// StreamInterceptor sets the outermost interceptor of streaming calls.
func StreamInterceptor(i grpc.StreamServerInterceptor) ServerOption {
	return func(s *Server) { s.streaming = slices.Insert(s.streaming, 0, i) }
}

// ChainStreamInterceptor adds interceptors of streaming calls, the outermost first.
func ChainStreamInterceptor(is ...grpc.StreamServerInterceptor) ServerOption {
	return func(s *Server) { s.streaming = append(s.streaming, is...) }
}

// StatsHandler adds a handler that is told of sessions and calls.
func StatsHandler(h stats.Handler) ServerOption {
	return func(s *Server) { s.base.stats = append(s.base.stats, h) }
}

// MaxRecvMsgSize bounds the bytes of a message that the server takes. The default is 4 MiB.
func MaxRecvMsgSize(n int) ServerOption { return func(s *Server) { s.base.maxRecv = n } }

// MaxSendMsgSize bounds the bytes of a message that the server sends. The default is 2 GiB.
func MaxSendMsgSize(n int) ServerOption { return func(s *Server) { s.base.maxSend = n } }

// ForceServerCodec has every call use one codec, whichever its caller names.
func ForceServerCodec(c encoding.Codec) ServerOption { return ForceServerCodecV2(firstCodec{c}) }

// ForceServerCodecV2 is ForceServerCodec for the newer kind of codec.
func ForceServerCodecV2(c encoding.CodecV2) ServerOption { return func(s *Server) { s.forced = c } }

// UnknownServiceHandler serves the methods that were not registered, as streaming calls.
func UnknownServiceHandler(h grpc.StreamHandler) ServerOption {
	return func(s *Server) { s.unknown = h }
}

// Limits sets limits of the server's node, and has no namesake. By default any number of
// handlers may run, and 16384 for one client.
func Limits(limits ...rpc.Option) ServerOption {
	return func(s *Server) { s.limits = append(s.limits, limits...) }
}

// A ClientOption is an option of NewClient. Each does what its namesake in package grpc does.
type ClientOption func(*Client)

// WithUnaryInterceptor sets the outermost interceptor of unary calls.
func WithUnaryInterceptor(i grpc.UnaryClientInterceptor) ClientOption {
	return func(c *Client) { c.unary = slices.Insert(c.unary, 0, i) }
}

// WithChainUnaryInterceptor adds interceptors of unary calls, the outermost first.
func WithChainUnaryInterceptor(is ...grpc.UnaryClientInterceptor) ClientOption {
	return func(c *Client) { c.unary = append(c.unary, is...) }
}

// WithStreamInterceptor sets the outermost interceptor of streaming calls.
func WithStreamInterceptor(i grpc.StreamClientInterceptor) ClientOption {
	return func(c *Client) { c.streaming = slices.Insert(c.streaming, 0, i) }
}

// WithChainStreamInterceptor adds interceptors of streaming calls, the outermost first.
func WithChainStreamInterceptor(is ...grpc.StreamClientInterceptor) ClientOption {
	return func(c *Client) { c.streaming = append(c.streaming, is...) }
}

// WithStatsHandler adds a handler that is told of sessions and calls.
func WithStatsHandler(h stats.Handler) ClientOption {
	return func(c *Client) { c.base.stats = append(c.base.stats, h) }
}

// WithDefaultCallOptions gives every call some options, before its own.
func WithDefaultCallOptions(options ...grpc.CallOption) ClientOption {
	return func(c *Client) { c.defaults = append(c.defaults, options...) }
}

// WithPerRPCCredentials adds credentials to every call.
func WithPerRPCCredentials(creds credentials.PerRPCCredentials) ClientOption {
	return func(c *Client) { c.credentials = append(c.credentials, creds) }
}

// WithUserAgent puts a product's name before this package's in the metadata "user-agent".
func WithUserAgent(agent string) ClientOption {
	return func(c *Client) { c.own[keyUserAgent] = []string{agent + " " + userAgent} }
}

// apply returns an error for an option that would have no effect here, and has one in grpc-go.
func (c *clientCall) apply(options []grpc.CallOption) error {
	var forced encoding.CodecV2
	var subtype string
	for _, option := range options {
		switch o := option.(type) {
		case grpc.StaticMethodCallOption, grpc.EmptyCallOption:
		case grpc.MaxRetryRPCBufferSizeCallOption: // Nothing is buffered for a repeat.
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
			c.results = append(c.results, o)
		case grpc.FailFastCallOption:
			c.waitForReady = !o.FailFast
		case grpc.MaxRecvMsgSizeCallOption:
			c.maxRecv = o.MaxRecvMsgSize
		case grpc.MaxSendMsgSizeCallOption:
			c.maxSend = o.MaxSendMsgSize
		case grpc.PerRPCCredsCallOption:
			c.credentials = o.Creds
		case grpc.AuthorityOverrideCallOption:
			c.authority = o.Authority
		case grpc.ContentSubtypeCallOption:
			subtype = o.ContentSubtype
		case grpc.ForceCodecCallOption:
			forced = firstCodec{o.Codec}
		case grpc.ForceCodecV2CallOption:
			forced = o.CodecV2
		case grpc.CompressorCallOption:
			if !c.setCompressor(o.CompressorType) {
				return status.Errorf(codes.Internal, "grpcfab: no compressor is registered as %q", o.CompressorType)
			}
		default:
			if !isForInterceptors(option) {
				return status.Errorf(codes.Internal, "grpcfab: the call option %T is not supported", option)
			}
		}
	}
	switch {
	case forced != nil:
		c.codec = codec{CodecV2: forced}
		subtype = cmp.Or(subtype, strings.ToLower(forced.Name()))
	case subtype != "" && !c.setCodec(subtype):
		return status.Errorf(codes.Internal, "grpcfab: no codec is registered as %q", subtype)
	}
	if subtype != "" {
		c.contentType = contentType + "+" + subtype
	}
	return nil
}

// isForInterceptors reports whether an option embeds grpc.EmptyCallOption, and so means nothing to grpc-go either.
func isForInterceptors(option grpc.CallOption) bool {
	value := reflect.Indirect(reflect.ValueOf(option))
	if value.Kind() != reflect.Struct {
		return false
	}
	field, ok := value.Type().FieldByName("EmptyCallOption")
	return ok && field.Anonymous
}

// finish reports the end of the call's last attempt, and gives the options what they take from it.
func (c *clientCall) finish(header metadata.MD, trailer rpc.Metadata, err error) {
	c.end(trailer, err)
	for _, option := range c.results {
		switch o := option.(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr = header
		case grpc.TrailerCallOption:
			*o.TrailerAddr = received(trailer)
		case grpc.PeerCallOption:
			if c.to != nil {
				*o.PeerAddr = *c.to.peer
			}
		}
	}
	for _, option := range c.results {
		if o, ok := option.(grpc.OnFinishCallOption); ok {
			o.OnFinish(err)
		}
	}
}
