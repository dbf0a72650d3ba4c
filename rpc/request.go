package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// A Handler serves a method. Each call runs on a goroutine of its own.
//
// The context ends at the caller's deadline, when the caller cancels or goes
// away, when the node closes, and when the handler returns. The node goes on
// reading the reply after the handler has returned, so do not change its bytes
// until Request.AfterReply says so.
type Handler func(ctx context.Context, r *Request) ([]byte, error)

// A Request is a call as its handler sees it. Its methods work only on one that a node has made.
type Request struct {
	// Peer is the caller. The handler may call it back, and read or write its regions.
	Peer   av.Addr
	Method string
	// Body is valid until the handler returns, and may be part of its reply.
	Body []byte
	// TLS describes the handshake in which the caller proved its certificate, and must
	// not be changed. It is nil without Config.TLS, and in a node's calls to itself.
	TLS *tls.ConnectionState

	served *served
}

// Session returns the session that has brought the call.
func (r *Request) Session() *Session { return r.served.session }

// Metadata returns a new copy of the caller's metadata, or nil if it sent none.
func (r *Request) Metadata() Metadata { return callwire.ParseMetadata(r.served.metadata) }

// MetadataValue returns the first value of one key, or "", and allocates nothing.
func (r *Request) MetadataValue(key string) string {
	return callwire.FirstValue(r.served.metadata, key)
}

// SetHeader adds to the metadata that goes before the first reply. It fails once that has gone.
func (r *Request) SetHeader(md Metadata) error { return r.addToHeader(md, false) }

// SendHeader is SetHeader, and then sends the header at once.
func (r *Request) SendHeader(md Metadata) error { return r.addToHeader(md, true) }

func (r *Request) addToHeader(md Metadata, send bool) error {
	s := r.served
	return s.amend("header", func(x *extras) (err error) {
		if s.headerSent {
			return errors.New("it has been sent")
		}
		if x.header, err = callwire.AppendMetadata(x.header, md); err == nil && send {
			s.write(s.appendHeader(s.frames(), true))
		}
		return err
	})
}

// SetTrailer adds to the metadata that goes with the call's outcome.
func (r *Request) SetTrailer(md Metadata) error {
	return r.served.amend("trailer", func(x *extras) (err error) {
		x.trailer, err = callwire.AppendMetadata(x.trailer, md)
		return err
	})
}

// AfterReply has free called once the handler has returned and the node has no more use for
// its reply, however the call ends. That is the time to put a reply's buffer back in its
// pool. Only the handler's own goroutine may set it, a later one takes its place, and it must not block.
func (r *Request) AfterReply(free func()) { r.served.afterReply = free }

// extras are what few calls have.
type extras struct{ header, trailer []byte } // encoded

// amend makes a change to the call's extras under the lock, unless the call is over.
func (s *served) amend(what string, change func(*extras) error) error {
	s.session.engine.Lock()
	defer s.session.engine.Unlock()
	if s.stream == nil || s.phase == answered {
		return s.ctx.Err()
	}
	if s.extras == nil {
		s.extras = new(extras)
	}
	if err := change(s.extras); err != nil {
		return fmt.Errorf("rpc: %s: %w", what, err)
	}
	return nil
}

// appendHeader appends the header's frame, unless its time has passed.
func (s *served) appendHeader(b []byte, evenIfEmpty bool) []byte {
	if x := s.extras; x != nil && !s.headerSent && (evenIfEmpty || len(x.header) > 0) {
		b = append(callwire.AppendHead(b, callwire.KindHeader, len(x.header)), x.header...)
	}
	s.headerSent = true
	return b
}
