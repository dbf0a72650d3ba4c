package grpcfab

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"

	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// A Server serves gRPC's services on one endpoint. All its methods are safe for concurrent use.
type Server struct {
	side // Its node is nil until Serve, which sets that under mu.

	// The options set these.
	unary     []grpc.UnaryServerInterceptor
	streaming []grpc.StreamServerInterceptor
	forced    encoding.CodecV2
	unknown   grpc.StreamHandler
	limits    []rpc.Option

	opened   chan struct{} // It is closed once Serve has an endpoint, or will get none.
	announce func()        // closes that, however often it is called

	mu       sync.Mutex
	services map[*grpc.ServiceDesc]any
	registry *grpc.Server // It checks and describes the services, and never serves.
	stopping bool
}

// NewServer returns a server with no services.
func NewServer(options ...ServerOption) *Server {
	s := &Server{side: side{base: newExchange(false)}, services: make(map[*grpc.ServiceDesc]any), registry: grpc.NewServer(), opened: make(chan struct{})}
	s.registry.Stop() // That keeps it out of channelz.
	s.announce = sync.OnceFunc(func() { close(s.opened) })
	for _, apply := range options {
		apply(s)
	}
	return s
}

// RegisterService implements grpc.ServiceRegistrar. Generated code calls it. It panics after Serve.
// As in grpc-go, a second service of one name is fatal, and so is an impl that is not of the service's type.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.node != nil {
		panic(fmt.Sprintf("grpcfab: the service %q is registered after Serve", desc.ServiceName))
	}
	s.registry.RegisterService(desc, impl)
	s.services[desc] = impl
}

func fullName(service, method string) string { return "/" + service + "/" + method }

// GetServiceInfo describes the services by their names, for package reflection.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.registry.GetServiceInfo()
}

// Serve opens an endpoint and serves on it, and returns nil once the server has been stopped, or
// an error if its link fails. It may be called once. After Stop or GracefulStop it returns grpc.ErrServerStopped.
func (s *Server) Serve(cfg rxd.Config) error {
	if err := s.open(cfg); err != nil {
		return err
	}
	<-s.node.Context().Done()
	s.Stop() // When that returns, the port is free.
	if cause := context.Cause(s.node.Context()); !errors.Is(cause, net.ErrClosed) {
		return fmt.Errorf("grpcfab: serve: %w", cause)
	}
	return nil
}

func (s *Server) open(cfg rxd.Config) error {
	defer s.announce()
	known := s.GetServiceInfo()
	for service, info := range known {
		for _, m := range info.Methods {
			if name := fullName(service, m.Name); len(name) > callwire.MaxMethod {
				return fmt.Errorf("grpcfab: serve: the name of the method %s has over %d bytes", name, callwire.MaxMethod)
			}
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopping:
		return grpc.ErrServerStopped
	case s.node != nil:
		return errors.New("grpcfab: serve: the server has an endpoint already")
	}
	s.cfg = cfg
	defaults := []rpc.Option{rpc.MaxHandlers(math.MaxInt), rpc.MaxRequest(s.base.maxRecv)}
	if err := s.openNode(append(defaults, s.limits...)...); err != nil {
		return fmt.Errorf("grpcfab: serve: %w", err)
	}
	for desc, impl := range s.services {
		for _, m := range desc.Methods {
			s.node.Handle(fullName(desc.ServiceName, m.MethodName), s.unaryHandler(impl, m))
		}
		for _, m := range desc.Streams {
			s.node.HandleStream(fullName(desc.ServiceName, m.StreamName), s.streamHandler(impl, m))
		}
	}
	s.node.Handle(session.ProbeMethod, func(context.Context, *rpc.Request) ([]byte, error) { return nil, nil })
	s.node.HandleOthers(s.othersHandler(known))
	return nil
}

// Endpoint waits for Serve, and returns the server's endpoint. That is nil if Serve has
// failed, or the server was stopped first.
func (s *Server) Endpoint() *rxd.Endpoint {
	<-s.opened
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.node == nil {
		return nil
	}
	return s.node.Endpoint()
}

// Addr returns the address of Endpoint, or the zero value if there is none.
func (s *Server) Addr() netip.AddrPort {
	if e := s.Endpoint(); e != nil {
		return e.LocalAddr()
	}
	return netip.AddrPort{}
}

// GracefulStop refuses new calls, which their clients then make elsewhere, and lets another
// process bind the address. It returns when the calls in progress have ended.
func (s *Server) GracefulStop() {
	s.stop(func(n *rpc.Node) error { return n.Shutdown(context.Background()) })
}

// Stop closes the server at once. The contexts of its handlers end, and their calls fail.
func (s *Server) Stop() { s.stop((*rpc.Node).Close) }

func (s *Server) stop(how func(*rpc.Node) error) {
	s.mu.Lock()
	s.stopping = true
	node := s.node
	s.mu.Unlock()
	s.announce()
	if node != nil {
		_ = how(node) // It may have been stopped before, which grpc-go allows.
	}
}
