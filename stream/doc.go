// Package stream has net.Conn and net.Listener over rxd, so that programs written
// for TCP run on it. Two lines change:
//
//	ln, err := stream.Listen(":9000")          // was net.Listen("tcp", ...)
//	conn, err := stream.Dial(ctx, "host:9000") // was net.Dial("tcp", ...)
//
// All connections to one peer share one rxd session. Each has its own window, so
// one that nobody reads holds up no other. Errors are those of package net.
//
// Close returns at once, and what was written is delivered afterwards. No kernel
// does that for a process that has gone, so call [Shutdown] before exiting.
//
// [Open] makes a [Transport] with settings of your own, such as a secret.
// docs/stream.md has the limits and the wire format.
package stream
