// Package unit has the native protocol's kinds of number, as distinct types so
// that one cannot be passed for another.
package unit

// A PacketNumber counts the packets of one direction of a path, from zero. It
// is never reused, so an ack always says which transmission arrived.
type PacketNumber uint64

// An Offset is a position in a lane or a body. The offset at which a record
// starts in its lane is also the id by which other records name it.
type Offset uint64

// Bytes is an amount of data. It has 64 bits on every platform, because a
// window times a round trip, or a budget times a number of peers, outgrows 32.
type Bytes int64
