package grpcfab

import (
	"context"
	"errors"
	"net"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rpc"
)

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
