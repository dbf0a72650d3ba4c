package main

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// The request to "blob" is the key of a region at the caller. The handler
// writes the blob straight into it, and replies with the blob's length.

func serveBlob(n *rpc.Node, blob []byte) {
	n.Handle("blob", func(ctx context.Context, r *rpc.Request) ([]byte, error) {
		if len(r.Body) != 8 {
			return nil, errors.New("the request is not a key")
		}
		key := binary.LittleEndian.Uint64(r.Body)
		if _, err := n.Endpoint().Do(ctx, rxd.Op{Kind: rxd.OpWrite, Flags: rxd.Unordered, Peer: r.Peer, Key: key, Buf: blob}); err != nil {
			return nil, err
		}
		return binary.LittleEndian.AppendUint64(nil, uint64(len(blob))), nil
	})
}

// fetchBlob returns the part of buf that the server has filled.
func fetchBlob(ctx context.Context, n *rpc.Node, server av.Addr, buf []byte) ([]byte, error) {
	region, err := n.Endpoint().Register(buf, rxd.RemoteWrite)
	if err != nil {
		return nil, err
	}
	// If the call gives up, closing the region keeps a late write out of buf.
	defer region.Close()
	reply, err := n.Call(ctx, server, "blob", binary.LittleEndian.AppendUint64(nil, region.Key()), nil)
	if err != nil {
		return nil, err
	}
	if len(reply) != 8 || binary.LittleEndian.Uint64(reply) > uint64(len(buf)) {
		return nil, errors.New("the reply is not a length that fits")
	}
	return buf[:binary.LittleEndian.Uint64(reply)], nil
}
