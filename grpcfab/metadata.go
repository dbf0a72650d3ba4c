package grpcfab

import (
	"maps"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/rpc"
)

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
