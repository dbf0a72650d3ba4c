package grpcfab

import (
	"bytes"
	"errors"
	"io"
	"math"
	"reflect"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// A format turns a call's messages into bytes and back.
type format struct {
	// codec is nil for grpc-go's own. That one keeps none of the bytes that it is given, so
	// we call package proto in its place, on buffers that are used again.
	codec            encoding.CodecV2
	compressor       encoding.Compressor // may be nil
	maxSend, maxRecv int
}

func defaultFormat() format {
	f := format{maxSend: math.MaxInt32, maxRecv: 4 << 20}
	f.setCodec("proto")
	return f
}

// setCodec reports whether a codec has been registered under the name.
func (f *format) setCodec(name string) bool {
	codec := encoding.GetCodecV2(name)
	if first := encoding.GetCodec(name); first != nil {
		codec = firstCodec{first}
	}
	if codec == nil {
		return false
	}
	f.codec = codec
	if t := reflect.TypeOf(codec); t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto" {
		f.codec = nil
	}
	return true
}

// setCompressor reports whether a compressor has been registered under the name, or it stands for none.
func (f *format) setCompressor(name string) bool {
	f.compressor = encoding.GetCompressor(name)
	return f.compressor != nil || name == "" || name == encoding.Identity
}

// A size is how many bytes a message has, and how many of them travel.
type size struct{ plain, packed int }

// encode writes a message over what buf has.
func (f *format) encode(buf *[]byte, message any) (size, error) {
	plain, err := f.marshal((*buf)[:0], message)
	if err != nil {
		return size{}, status.Errorf(codes.Internal, "grpc: error while marshaling: %v", err)
	}
	*buf = plain
	if f.compressor != nil {
		if *buf, err = f.compress(plain); err != nil {
			return size{}, status.Errorf(codes.Internal, "grpc: error while compressing: %v", err)
		}
	}
	if len(*buf) > f.maxSend {
		return size{}, status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", len(*buf), f.maxSend)
	}
	return size{len(plain), len(*buf)}, nil
}

// decode reads a message, which keeps nothing of packed.
func (f *format) decode(packed []byte, message any) (_ size, err error) {
	plain := packed
	if f.compressor != nil {
		if plain, err = f.decompress(packed); err != nil {
			return size{}, status.Errorf(codes.Internal, "grpc: failed to decompress the received message: %v", err)
		}
	}
	if len(plain) > f.maxRecv {
		return size{}, status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d bytes)", f.maxRecv)
	}
	if err := f.unmarshal(plain, message); err != nil {
		return size{}, status.Errorf(codes.Internal, "grpc: failed to unmarshal the received message: %v", err)
	}
	return size{len(plain), len(packed)}, nil
}

func (f *format) marshal(b []byte, message any) ([]byte, error) {
	if message == nil { // grpc-go asks no codec.
		return b, nil
	}
	if f.codec == nil {
		m, err := asProto(message)
		if err != nil {
			return nil, err
		}
		return proto.MarshalOptions{}.MarshalAppend(b, m)
	}
	pieces, err := f.codec.Marshal(message)
	for _, piece := range pieces {
		b = append(b, piece.ReadOnlyData()...)
	}
	pieces.Free()
	return b, err
}

func (f *format) unmarshal(b []byte, message any) error {
	if f.codec != nil {
		return f.codec.Unmarshal(mem.BufferSlice{mem.SliceBuffer(bytes.Clone(b))}, message)
	}
	m, err := asProto(message)
	if err != nil {
		return err
	}
	return proto.Unmarshal(b, m)
}

func asProto(message any) (proto.Message, error) {
	switch m := message.(type) {
	case proto.Message:
		return m, nil
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(m), nil
	}
	return nil, errors.New("the message is not a proto.Message")
}

func (f *format) compress(plain []byte) ([]byte, error) {
	var packed bytes.Buffer
	w, err := f.compressor.Compress(&packed)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(plain)
	err = errors.Join(err, w.Close())
	return packed.Bytes(), err
}

// decompress stops just beyond maxRecv.
func (f *format) decompress(packed []byte) ([]byte, error) {
	r, err := f.compressor.Decompress(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	if closer, ok := r.(io.Closer); ok {
		defer closer.Close()
	}
	return io.ReadAll(io.LimitReader(r, min(int64(f.maxRecv), math.MaxInt64-1)+1))
}

// A firstCodec is a codec of grpc-go's first kind as one of its second.
type firstCodec struct{ encoding.Codec }

func (c firstCodec) Marshal(message any) (mem.BufferSlice, error) {
	b, err := c.Codec.Marshal(message)
	return mem.BufferSlice{mem.SliceBuffer(b)}, err
}

func (c firstCodec) Unmarshal(data mem.BufferSlice, message any) error {
	return c.Codec.Unmarshal(data[0].ReadOnlyData(), message) // format.unmarshal gives one piece.
}

// A buffer holds one encoded message at a time, and grows to fit.
type buffer struct {
	bytes []byte
	free  func()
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
