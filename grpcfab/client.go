package grpcfab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// A Client makes gRPC's calls to the servers of one target. It is a
// grpc.ClientConnInterface, and all its methods are safe for concurrent use.
type Client struct {
	// The options set these.
	unary       []grpc.UnaryClientInterceptor
	streaming   []grpc.StreamClientInterceptor
	stats       statsHandlers
	defaults    []grpc.CallOption
	credentials []credentials.PerRPCCredentials
	own         rpc.Metadata // what every call has
	lookUp      func(ctx context.Context, network, host string) ([]netip.Addr, error)

	target     string
	cfg        rxd.Config
	format     format
	node       *rpc.Node
	standIn    *grpc.ClientConn
	invoke     grpc.UnaryInvoker // with the interceptors
	newStream  grpc.Streamer
	replicas   replicaSet
	closed     signal
	background sync.WaitGroup
}

// NewClient returns a client on a new endpoint, and starts to look for servers. The target
// is "host:port" or several of those with commas between, and may start with "dns:///".
// Every address of each host is a replica, and those that are up take calls in turn.
//
// With cfg.TLS, a replica's certificate must have the host's name as the target has it.
func NewClient(target string, cfg rxd.Config, options ...ClientOption) (*Client, error) {
	c, err := newClient(target, withDefaults(cfg), options)
	if err != nil {
		return nil, fmt.Errorf("grpcfab: new client: %w", err)
	}
	return c, nil
}

func newClient(target string, cfg rxd.Config, options []ClientOption) (*Client, error) {
	hosts, authority, err := parseTarget(target)
	if err != nil {
		return nil, err
	}
	c := &Client{
		own: rpc.Metadata{keyAuthority: {authority}}, lookUp: net.DefaultResolver.LookupNetIP,
		target: target, cfg: cfg, format: defaultFormat(), closed: newSignal(),
	}
	for _, apply := range options {
		apply(c)
	}
	if !isPrivate(&cfg) && slices.ContainsFunc(c.credentials, credentials.PerRPCCredentials.RequireTransportSecurity) {
		return nil, errInsecure
	}
	if err := new(callSettings).apply(c.defaults); err != nil {
		return nil, err
	}
	if c.standIn, err = c.newStandIn(); err != nil {
		return nil, err
	}
	if c.node, err = rpc.Open(cfg, rpc.MaxCallsPerPeer(mostCalls)); err != nil {
		_ = c.standIn.Close() // It is open.
		return nil, err
	}
	c.chainInterceptors()
	c.replicas.up.Store(new([]*conn))
	c.replicas.lookAgain = make(chan struct{}, 1)
	c.replicas.changed = make(chan struct{})
	c.background.Go(func() { c.followNames(hosts) })
	return c, nil
}

var errInsecure = errors.New("the credentials need Config.TLS or Config.Secret")

// newStandIn returns a grpc.ClientConn that never connects, and hands its calls to c.
func (c *Client) newStandIn() (*grpc.ClientConn, error) {
	return grpc.NewClient(c.target,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.ErrUnsupported }),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
			return c.Invoke(ctx, method, request, reply, options...)
		}),
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			return c.NewStream(ctx, desc, method, options...)
		}))
}

func (c *Client) chainInterceptors() {
	c.invoke = c.callUnary
	for _, intercept := range slices.Backward(c.unary) {
		next := c.invoke
		c.invoke = func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, options ...grpc.CallOption) error {
			return intercept(ctx, method, request, reply, cc, next, options...)
		}
	}
	c.newStream = c.callStreaming
	for _, intercept := range slices.Backward(c.streaming) {
		next := c.newStream
		c.newStream = func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
			return intercept(ctx, desc, cc, method, next, options...)
		}
	}
}

// Invoke implements grpc.ClientConnInterface. Generated code calls it.
func (c *Client) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return c.invoke(ctx, method, request, reply, c.standIn, c.withDefaults(options)...)
}

// NewStream implements grpc.ClientConnInterface. Generated code calls it.
func (c *Client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.newStream(ctx, desc, c.standIn, method, c.withDefaults(options)...)
}

func (c *Client) withDefaults(options []grpc.CallOption) []grpc.CallOption {
	if len(c.defaults) == 0 {
		return options
	}
	return slices.Concat(c.defaults, options)
}

// ClientConn is for code that needs that very type, and is what interceptors are given. Its
// calls are the client's and it has the target, but it has no state of its own to watch.
func (c *Client) ClientConn() *grpc.ClientConn { return c.standIn }

// Endpoint returns the client's endpoint, for its address and statistics.
func (c *Client) Endpoint() *rxd.Endpoint { return c.node.Endpoint() }

// Close closes the client at once. Its calls fail with codes.Canceled.
func (c *Client) Close() error {
	c.closed.give()
	err := c.node.Close()
	c.background.Wait()
	_ = c.standIn.Close() // It fails only if it has been closed before.
	return err
}
