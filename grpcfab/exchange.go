package grpcfab

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"reflect"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// An exchange is what either side of a call needs for its messages: how they turn into
// bytes and back, and who is told of that.
type exchange struct {
	codec            codec
	compressor       encoding.Compressor // may be nil
	maxSend, maxRecv int

	stats    []stats.Handler
	isClient bool
	ctx      context.Context // the call's, as the stats handlers have tagged it
}

type codec struct {
	encoding.CodecV2
	// isProto says that it is grpc-go's own. That one keeps none of the bytes that it is given, so
	// we call package proto in its place, on buffers that are used again.
	isProto bool
}

func newExchange(isClient bool) exchange {
	x := exchange{maxSend: math.MaxInt32, maxRecv: 4 << 20, isClient: isClient}
	x.setCodec("proto")
	return x
}

// setCodec reports whether a codec has been registered under the name.
func (x *exchange) setCodec(name string) bool {
	found := encoding.GetCodecV2(name)
	if first := encoding.GetCodec(name); first != nil {
		found = firstCodec{first}
	}
	if t := reflect.TypeOf(found); t != nil {
		x.codec = codec{found, t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto"}
	}
	return found != nil
}

// setCompressor reports whether a compressor has been registered under the name, or it stands for none.
func (x *exchange) setCompressor(name string) bool {
	x.compressor = encoding.GetCompressor(name)
	return x.compressor != nil || name == "" || name == encoding.Identity
}

// encode writes a message over what buf has.
func (x *exchange) encode(buf *buffer, message any) (err error) {
	if buf.bytes, err = x.marshal(buf.bytes[:0], message); err != nil {
		return status.Errorf(codes.Internal, "grpc: error while marshaling: %v", err)
	}
	buf.plainLen = len(buf.bytes)
	if buf.bytes, err = x.compress(buf.bytes); err != nil {
		return status.Errorf(codes.Internal, "grpc: error while compressing: %v", err)
	}
	if len(buf.bytes) > x.maxSend {
		return status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", len(buf.bytes), x.maxSend)
	}
	return nil
}

// prefixLen is what gRPC counts on the wire for a message, besides its bytes.
const prefixLen = 5

// sent reports the message that buf has.
func (x *exchange) sent(buf *buffer, message any) {
	if n := len(buf.bytes); x.stats != nil {
		x.tell(&stats.OutPayload{
			Client: x.isClient, Payload: message, Length: buf.plainLen, CompressedLength: n, WireLength: prefixLen + n, SentTime: time.Now(),
		})
	}
}

// decode reads a message, which keeps nothing of packed, and reports it.
func (x *exchange) decode(packed []byte, message any) error {
	plain, err := x.decompress(packed)
	if err != nil {
		return status.Errorf(codes.Internal, "grpc: failed to decompress the received message: %v", err)
	}
	if len(plain) > x.maxRecv {
		return status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d bytes)", x.maxRecv)
	}
	if err := x.unmarshal(plain, message); err != nil {
		return status.Errorf(codes.Internal, "grpc: failed to unmarshal the received message: %v", err)
	}
	if n := len(packed); x.stats != nil {
		x.tell(&stats.InPayload{
			Client: x.isClient, Payload: message, Length: len(plain), CompressedLength: n, WireLength: prefixLen + n, RecvTime: time.Now(),
		})
	}
	return nil
}

func (x *exchange) tag(info *stats.RPCTagInfo) {
	for _, h := range x.stats {
		x.ctx = h.TagRPC(x.ctx, info)
	}
}

func (x *exchange) tell(event stats.RPCStats) {
	for _, h := range x.stats {
		h.HandleRPC(x.ctx, event)
	}
}

func (x *exchange) marshal(b []byte, message any) ([]byte, error) {
	if message == nil { // grpc-go asks no codec.
		return b, nil
	}
	if m, ok := message.(protoadapt.MessageV1); ok && x.codec.isProto {
		return proto.MarshalOptions{}.MarshalAppend(b, protoadapt.MessageV2Of(m))
	}
	pieces, err := x.codec.Marshal(message)
	for _, piece := range pieces {
		b = append(b, piece.ReadOnlyData()...)
	}
	pieces.Free()
	return b, err
}

func (x *exchange) unmarshal(b []byte, message any) error {
	if m, ok := message.(protoadapt.MessageV1); ok && x.codec.isProto {
		return proto.Unmarshal(b, protoadapt.MessageV2Of(m))
	}
	return x.codec.Unmarshal(mem.BufferSlice{mem.SliceBuffer(bytes.Clone(b))}, message)
}

func (x *exchange) compress(plain []byte) ([]byte, error) {
	if x.compressor == nil {
		return plain, nil
	}
	var packed bytes.Buffer
	w, err := x.compressor.Compress(&packed)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(plain)
	err = errors.Join(err, w.Close())
	return packed.Bytes(), err
}

// decompress stops just beyond maxRecv.
func (x *exchange) decompress(packed []byte) ([]byte, error) {
	if x.compressor == nil {
		return packed, nil
	}
	r, err := x.compressor.Decompress(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	if closer, ok := r.(io.Closer); ok {
		defer closer.Close()
	}
	return io.ReadAll(io.LimitReader(r, min(int64(x.maxRecv), math.MaxInt64-1)+1))
}

// A firstCodec is a codec of grpc-go's first kind as one of its second.
type firstCodec struct{ encoding.Codec }

func (c firstCodec) Marshal(message any) (mem.BufferSlice, error) {
	b, err := c.Codec.Marshal(message)
	return mem.BufferSlice{mem.SliceBuffer(b)}, err
}

func (c firstCodec) Unmarshal(data mem.BufferSlice, message any) error {
	return c.Codec.Unmarshal(data[0].ReadOnlyData(), message) // exchange.unmarshal gives one piece.
}

// A buffer holds one encoded message at a time, and grows to fit.
type buffer struct {
	bytes    []byte
	plainLen int // before compression
	free     func()
}

// Requests and replies have a pool each, since their sizes often differ widely.
var requestBuffers, replyBuffers sync.Pool

func newBuffer(pool *sync.Pool) *buffer {
	b, ok := pool.Get().(*buffer)
	if !ok {
		b = new(buffer)
		b.free = func() { pool.Put(b) }
	}
	return b
}

// reuse empties a stream's buffer, and lets it go if it is long and its last message was not.
func reuse(b []byte) []byte {
	if cap(b) > max(4*len(b), 64<<10) {
		return nil
	}
	return b[:0]
}
