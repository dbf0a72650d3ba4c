package main

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// The server's memory is a count of the heap's bytes in use, the buckets, and
// the heap. A bucket refers to a chain of records, newest first. A record never
// changes once it is linked, so a reader needs no lock, and a client that dies
// halfway harms nobody. Nothing is ever freed.
const (
	usedAt    = 0
	bucketsAt = 8
	buckets   = 1024
	heapAt    = bucketsAt + 8*buckets

	// A record holds a reference to the next record, the key's length, the key and the value.
	headerLen = 8 + 4
	// A reference has a record's length in its low lenBits bits, and the record's
	// offset above them. The reference zero ends a chain.
	lenBits = 24
)

var errNotFound = errors.New("no such key")

// A store is a client's view of the server's region. It is safe for concurrent use.
type store struct {
	ep     *rxd.Endpoint
	server av.Addr
	key    uint64
}

func bucketOf(key string) uint64 {
	return bucketsAt + 8*uint64(crc32.ChecksumIEEE([]byte(key))%buckets)
}

// access is Unordered, so a write that fails takes no other goroutine's operation with it.
func (s *store) access(ctx context.Context, kind rxd.Kind, offset uint64, b []byte) error {
	_, err := s.ep.Do(ctx, rxd.Op{Kind: kind, Flags: rxd.Unordered, Peer: s.server, Key: s.key, Offset: offset, Buf: b})
	return err
}

// put fails with rxd.ErrAccess once the heap is full.
func (s *store) put(ctx context.Context, key, value string) error {
	record := binary.LittleEndian.AppendUint32(make([]byte, 8), uint32(len(key)))
	record = append(record, key+value...)
	size := uint64(len(record))
	if size >= 1<<lenBits {
		return errors.New("key and value are too large")
	}
	used, err := s.ep.FetchAdd(ctx, s.server, s.key, usedAt, size)
	if err != nil {
		return err
	}
	at := heapAt + used
	// Guess that the bucket is empty. A swap that fails tells what is really there.
	for next := uint64(0); ; {
		binary.LittleEndian.PutUint64(record, next)
		if err := s.access(ctx, rxd.OpWrite, at, record); err != nil {
			return err
		}
		found, err := s.ep.CompareSwap(ctx, s.server, s.key, bucketOf(key), next, at<<lenBits|size)
		if err != nil || found == next {
			return err
		}
		// The record is in place by now, so a retry writes only its reference to the next.
		next, record = found, record[:8]
	}
}

func (s *store) get(ctx context.Context, key string) (string, error) {
	head, err := s.ep.Do(ctx, rxd.Op{
		Kind: rxd.OpFetch, AtomicOp: rxd.AtomicRead, Datatype: rxd.Uint64, Peer: s.server, Key: s.key, Offset: bucketOf(key),
	})
	if err != nil {
		return "", err
	}
	for ref := head.Data; ref != 0; {
		record := make([]byte, max(headerLen, ref&(1<<lenBits-1)))
		if err := s.access(ctx, rxd.OpRead, ref>>lenBits, record); err != nil {
			return "", err
		}
		n, rest := binary.LittleEndian.Uint32(record[8:]), record[headerLen:]
		if n > uint32(len(rest)) {
			return "", errors.New("damaged record")
		}
		if string(rest[:n]) == key {
			return string(rest[n:]), nil
		}
		ref = binary.LittleEndian.Uint64(record)
	}
	return "", errNotFound
}
