package grpcfab

import (
	"context"
	"errors"
	"maps"
	"net"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rpc"
)

// This file has the form in which a call's metadata and its status travel.

// A client sends the authority with every call, and the others if they are not the default.
const (
	keyAuthority   = ":authority"
	keyContentType = "content-type"
	keyUserAgent   = "user-agent"
	keyEncoding    = "grpc-encoding"

	contentType = "application/grpc"
	userAgent   = "grpcfab"
)

// isReserved reports whether gRPC keeps a key for itself, and drops a program's value for it.
func isReserved(key string) bool {
	switch key {
	case keyContentType, keyUserAgent, keyEncoding, "grpc-message-type", "grpc-message", "grpc-status", "grpc-timeout", "te":
		return true
	}
	return strings.HasPrefix(key, ":")
}

// sendable returns what travels of a program's metadata. It refuses what gRPC does, so
// that a service works the same on both.
func sendable(md metadata.MD) (rpc.Metadata, error) {
	out := make(rpc.Metadata, len(md))
	for key, values := range md {
		if isReserved(key) {
			continue
		}
		out[key] = values
		if key == "" || strings.Trim(key, "0123456789abcdefghijklmnopqrstuvwxyz-_.") != "" {
			return nil, status.Errorf(codes.Internal, "grpcfab: the metadata key %q is not of [0-9a-z-_.]", key)
		}
		for _, value := range values {
			if !strings.HasSuffix(key, "-bin") && strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
				return nil, status.Errorf(codes.Internal, "grpcfab: a value of the metadata key %q is not printable ASCII", key)
			}
		}
	}
	return out, nil
}

// received returns a copy of metadata that has arrived, with each key of defaults that it lacks.
func received(md rpc.Metadata, defaults ...string) metadata.MD {
	out := metadata.Pairs(defaults...)
	maps.Copy(out, md)
	return out
}

// asHandlerError returns a status in the form in which it travels. If its code and
// text are not all of it, the details are the whole status.
func asHandlerError(s *status.Status) error {
	if s.Code() == codes.OK {
		return nil
	}
	whole := s.Proto()
	whole.Message = strings.ToValidUTF8(whole.Message, "\uFFFD")
	e := &rpc.HandlerError{Code: uint32(s.Code()), Message: whole.Message}
	if len(whole.Details) > 0 || len(whole.Message) > callwire.MaxText {
		details, _ := proto.Marshal(whole) // If that fails, the code and the text still travel.
		e.Details = string(details)
	}
	return e
}

// asStatusError returns the status for an error of package rpc, or of a context.
func asStatusError(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	if e, ok := errors.AsType[*rpc.HandlerError](err); ok {
		if e.Code == 0 { // The server is a plain node of package rpc.
			return status.Error(codes.Unknown, e.Message)
		}
		s := status.New(codes.Code(e.Code), e.Message)
		if whole := s.Proto(); e.Details != "" && proto.Unmarshal([]byte(e.Details), whole) == nil && codes.Code(whole.Code) == s.Code() {
			s = status.FromProto(whole)
		}
		return s.Err()
	}
	code := codes.Unavailable
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return status.FromContextError(context.DeadlineExceeded).Err()
	case errors.Is(err, context.Canceled):
		return status.FromContextError(context.Canceled).Err()
	case errors.Is(err, net.ErrClosed):
		code = codes.Canceled
	case errors.Is(err, rpc.ErrTooLarge), errors.Is(err, rpc.ErrBusy):
		code = codes.ResourceExhausted
	case errors.Is(err, rpc.ErrUnknownMethod):
		code = codes.Unimplemented
	case errors.Is(err, rpc.ErrPanic):
		code = codes.Internal
	}
	return status.Error(code, err.Error())
}
