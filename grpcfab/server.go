package grpcfab

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"

	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// A Server serves gRPC's services on one endpoint. All its methods are safe for concurrent use.
type Server struct {
	// The options set these.
	unary     []grpc.UnaryServerInterceptor
	streaming []grpc.StreamServerInterceptor
	base      exchange // what each call starts from
	forced    encoding.CodecV2
	unknown   grpc.StreamHandler
	limits    []rpc.Option

	conns sync.Map // for each *rpc.Session, a func() context.Context

	opened   chan struct{} // It is closed once Serve has an endpoint, or will get none.
	announce func()        // closes that, however often it is called

	mu       sync.Mutex
	services map[string]service
	stopping bool
	cfg      rxd.Config
	node     *rpc.Node // nil until Serve
}

type service struct {
	desc *grpc.ServiceDesc
	impl any
}

const (
	// probeMethod is what a client calls to find out whether a server is up. No method of gRPC has that name.
	probeMethod = ""
	// mostCalls is the highest rpc.MaxCallsPerPeer. gRPC has no such limit.
	mostCalls = 16384
)

// NewServer returns a server with no services.
func NewServer(options ...ServerOption) *Server {
	s := &Server{base: newExchange(false), services: make(map[string]service), opened: make(chan struct{})}
	s.announce = sync.OnceFunc(func() { close(s.opened) })
	for _, apply := range options {
		apply(s)
	}
	return s
}

// RegisterService implements grpc.ServiceRegistrar. Generated code calls it. It panics after
// Serve, for a second service of one name, and if impl is not of the service's type.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, isTaken := s.services[desc.ServiceName]
	switch {
	case s.node != nil:
		panic(fmt.Sprintf("grpcfab: the service %q is registered after Serve", desc.ServiceName))
	case isTaken:
		panic(fmt.Sprintf("grpcfab: the service %q is registered twice", desc.ServiceName))
	case impl != nil && !reflect.TypeOf(impl).Implements(reflect.TypeOf(desc.HandlerType).Elem()):
		panic(fmt.Sprintf("grpcfab: %T does not implement the service %q", impl, desc.ServiceName))
	}
	s.services[desc.ServiceName] = service{desc, impl}
}

func fullName(service, method string) string { return "/" + service + "/" + method }

// GetServiceInfo describes the services by their names, for package reflection.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	infos := make(map[string]grpc.ServiceInfo)
	for name, service := range s.services {
		info := grpc.ServiceInfo{Metadata: service.desc.Metadata}
		for _, m := range service.desc.Methods {
			info.Methods = append(info.Methods, grpc.MethodInfo{Name: m.MethodName})
		}
		for _, m := range service.desc.Streams {
			info.Methods = append(info.Methods, grpc.MethodInfo{Name: m.StreamName, IsClientStream: m.ClientStreams, IsServerStream: m.ServerStreams})
		}
		infos[name] = info
	}
	return infos
}

// Serve opens an endpoint and serves on it, and returns nil once the server has been stopped, or
// an error if its link fails. It may be called once. After Stop or GracefulStop it returns grpc.ErrServerStopped.
func (s *Server) Serve(cfg rxd.Config) error {
	if err := s.open(withDefaults(cfg)); err != nil {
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
	for service, info := range s.GetServiceInfo() {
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
	defaults := []rpc.Option{rpc.MaxHandlers(math.MaxInt), rpc.MaxCallsPerPeer(mostCalls), rpc.MaxRequest(s.base.maxRecv)}
	node, err := rpc.Open(cfg, slices.Concat(defaults, s.limits)...)
	if err != nil {
		return fmt.Errorf("grpcfab: serve: %w", err)
	}
	s.cfg = cfg
	s.node = node
	for name, service := range s.services {
		for _, m := range service.desc.Methods {
			node.Handle(fullName(name, m.MethodName), s.unaryHandler(service.impl, m))
		}
		for _, m := range service.desc.Streams {
			node.HandleStream(fullName(name, m.StreamName), s.streamHandler(service.impl, m))
		}
	}
	node.Handle(probeMethod, func(context.Context, *rpc.Request) ([]byte, error) { return nil, nil })
	node.HandleOthers(s.othersHandler())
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

// connOf returns a context with the values that the calls of a session share.
func (s *Server) connOf(session *rpc.Session) context.Context {
	conn, ok := s.conns.Load(session)
	if !ok {
		conn, _ = s.conns.LoadOrStore(session, sync.OnceValue(func() context.Context {
			ctx, end := s.base.beginConn(peerOf(session, &s.cfg))
			context.AfterFunc(session.Context(), func() {
				s.conns.Delete(session)
				end()
			})
			return ctx
		}))
	}
	return conn.(func() context.Context)()
}
