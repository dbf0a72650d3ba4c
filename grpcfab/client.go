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
	side

	// The options set these.
	unary       []grpc.UnaryClientInterceptor
	streaming   []grpc.StreamClientInterceptor
	defaults    []grpc.CallOption
	credentials []credentials.PerRPCCredentials
	own         rpc.Metadata // what every call has
	lookUp      func(ctx context.Context, network, host string) ([]netip.Addr, error)

	standIn    *grpc.ClientConn
	replicas   replicaSet
	background sync.WaitGroup
}

// NewClient returns a client on a new endpoint, and starts to look for servers. The target
// is "host:port" or several of those with commas between, and may start with "dns:///".
// Every address of each host is a replica, and those that are up take calls in turn.
//
// With cfg.TLS, a replica's certificate must have the host's name as the target has it.
func NewClient(target string, cfg rxd.Config, options ...ClientOption) (*Client, error) {
	c, err := newClient(target, cfg, options)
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
	c := &Client{side: side{base: newExchange(true), cfg: cfg}, own: rpc.Metadata{keyAuthority: {authority}}, lookUp: net.DefaultResolver.LookupNetIP}
	for _, apply := range options {
		apply(c)
	}
	if !c.isPrivate() && slices.ContainsFunc(c.credentials, credentials.PerRPCCredentials.RequireTransportSecurity) {
		return nil, errInsecure
	}
	if err := new(clientCall).apply(c.defaults); err != nil {
		return nil, err
	}
	if c.standIn, err = c.newStandIn(target); err != nil {
		return nil, err
	}
	c.front.HasChoice = func() bool { return len(c.replicas.up()) > 1 }
	if err := c.openNode(); err != nil {
		_ = c.standIn.Close() // It is open.
		return nil, err
	}
	c.replicas.view.Store(&view{changed: make(chan struct{})})
	c.replicas.lookAgain = make(chan struct{}, 1)
	c.background.Go(func() { c.followNames(hosts) })
	return c, nil
}

var errInsecure = errors.New("the credentials need Config.TLS or Config.Secret")

// newStandIn returns a grpc.ClientConn that never connects. It adds the default options to
// each call, and hands it through the interceptors to c.
func (c *Client) newStandIn(target string) (*grpc.ClientConn, error) {
	invoke := c.callUnary
	for _, intercept := range slices.Backward(c.unary) { // grpc-go's chain would allocate at each call.
		next := invoke
		invoke = func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, options ...grpc.CallOption) error {
			return intercept(ctx, method, request, reply, cc, next, options...)
		}
	}
	return grpc.NewClient(target,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.ErrUnsupported }),
		grpc.WithDefaultCallOptions(c.defaults...),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
			return invoke(ctx, method, request, reply, cc, options...)
		}),
		grpc.WithChainStreamInterceptor(append(c.streaming, c.callStreaming)...))
}

// Invoke implements grpc.ClientConnInterface. Generated code calls it.
func (c *Client) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return c.standIn.Invoke(ctx, method, request, reply, options...)
}

// NewStream implements grpc.ClientConnInterface. Generated code calls it.
func (c *Client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.standIn.NewStream(ctx, desc, method, options...)
}

// ClientConn is for code that needs that very type, and is what interceptors are given. Its
// calls are the client's and it has the target, but it has no state of its own to watch.
func (c *Client) ClientConn() *grpc.ClientConn { return c.standIn }

// Endpoint returns the client's endpoint, for its address and statistics.
func (c *Client) Endpoint() *rxd.Endpoint { return c.node.Endpoint() }

// Close closes the client at once. Its calls fail with codes.Canceled.
func (c *Client) Close() error {
	err := c.node.Close()
	c.background.Wait()
	_ = c.standIn.Close() // It fails only if it has been closed before.
	return err
}
