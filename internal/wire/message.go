package wire

import "encoding/binary"

// These are shortcuts for the Message records of small messages, whose length
// takes one byte or two.

// MessageSize measures one at the start of b, which the caller has written itself.
func MessageSize(b []byte) (header, payload int) {
	at := 1
	if Flags(b[0])&Tagged != 0 {
		at += 8
	}
	if Flags(b[0])&HasData != 0 {
		at += 8
	}
	if b[at] < 0x80 {
		return at + 1, int(b[at])
	}
	return at + 2, int(b[at]&0x7f) | int(b[at+1])<<7
}

// MessageRun counts the whole ones at the start of b whose headers differ in
// nothing but the tag, and have no other field. If there are none, Record.Parse
// can tell what b has.
func MessageRun(b []byte) (header, payload, n int) {
	if len(b) == 0 || b[0]&^byte(Tagged) != byte(Message) {
		return 0, 0, 0
	}
	lengthAt := 1
	if Flags(b[0])&Tagged != 0 {
		lengthAt += 8
	}
	if len(b) < lengthAt+2 || b[lengthAt]&b[lengthAt+1] >= 0x80 {
		return 0, 0, 0
	}
	header, payload = MessageSize(b)
	for m := b; len(m) >= header+payload; m = m[header+payload:] {
		if m[0] != b[0] || m[lengthAt] != b[lengthAt] || m[header-1] != b[header-1] {
			break
		}
		n++
	}
	return header, payload, n
}

// MessageTag returns the tag of the one at the start of b, if it has a tag.
func MessageTag(b []byte) (tag uint64, tagged bool) {
	if Flags(b[0])&Tagged == 0 {
		return 0, false
	}
	return binary.LittleEndian.Uint64(b[1:]), true
}

// SetMessageTag changes the tag of the tagged one at the start of b.
func SetMessageTag(b []byte, tag uint64) { binary.LittleEndian.PutUint64(b[1:], tag) }
