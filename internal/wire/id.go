package wire

import (
	"crypto/sha256"
	"net/netip"
)

// An endpoint may spread its sessions over shards, which share its port. A few bits of
// each session id say where a packet belongs, and the others are random.
const (
	// ShardOffset is where a link finds the lowest byte of the receiver's id, which names its shard.
	ShardOffset = 8
	// MaxShards bounds the shards of an endpoint.
	MaxShards = 32

	hintShift    = 8
	purposeShift = 16
)

// A Purpose says what a Hello is for. It is part of the initiator's id, so that the
// responder can choose a shard before it decrypts anything.
type Purpose uint8

// The purposes.
const (
	ForSession Purpose = iota // an ordinary session, which stays with the first shard
	ForPrivate                // a private session; the hint is random
	ForMember                 // a further session of a family; the hints of its members differ
	ForQuery                  // a query; the hint is the shard of the session asked about
)

// ShardOf returns the shard of the side that chose an id.
func ShardOf(id uint64) uint8 { return uint8(id) }

// WithShard returns id as one of that shard.
func WithShard(id uint64, shard uint8) uint64 { return id&^0xff | uint64(shard) }

// PurposeOf returns what the id of a Hello says.
func PurposeOf(id uint64) (p Purpose, hint uint8) {
	return Purpose(id >> purposeShift & 3), uint8(id >> hintShift)
}

// WithPurpose returns id as one that says this.
func WithPurpose(id uint64, p Purpose, hint uint8) uint64 {
	return id&^(3<<purposeShift|0xff<<hintShift) | uint64(p)<<purposeShift | uint64(hint)<<hintShift
}

// VouchID returns what a Vouch calls a session, given its ids at the Vouch's
// sender and receiver, and the sender's address in it or else the zero value.
// It is a hash because a session's id is all that guards a plain session.
func VouchID(sender, receiver uint64, addr netip.AddrPort) uint64 {
	ip := addr.Addr().As16()
	b := le.AppendUint64(le.AppendUint64(make([]byte, 0, 34), sender), receiver)
	sum := sha256.Sum256(le.AppendUint16(append(b, ip[:]...), addr.Port()))
	return le.Uint64(sum[:]) & MaxInt
}
