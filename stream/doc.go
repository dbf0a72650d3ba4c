// Package stream has net.Conn and net.Listener over rxd, so that programs written
// for TCP run on it. Two lines change:
//
//	ln, err := stream.Listen(":9000")          // was net.Listen("tcp", ...)
//	conn, err := stream.Dial(ctx, "host:9000") // was net.Dial("tcp", ...)
//
// Connections to one peer share a session, and so share packets. Each has its own
// offsets and window, so one that loses a packet or that nobody reads holds up no
// other. Addresses and errors are those of TCP in package net.
//
// No kernel delivers for a process that has gone, so [Conn.Close] returns only once
// the peer holds what was written.
//
// [Open] makes a [Transport] with settings of your own, such as a secret.
// [ListenConfig] and [Dialer] keep TCP working beside it. docs/stream.md has the limits.
package stream
