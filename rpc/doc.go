// Package rpc makes calls over rxd: bytes in and bytes out, so any encoding
// will do.
//
// A [Node] owns one endpoint, on which it both serves and calls. [Node.Handle]
// gives a method its handler, and [Node.Call] runs a method at a peer and waits
// for the reply. There is nothing to dial: a peer is a handle from the address
// vector of [Node.Endpoint], or the [Request.Peer] of a call that it made.
// [Node.CallWith] adds metadata, and [Node.Stream] and [Node.HandleStream] are for
// calls with many messages.
//
// # Failures
//
// A call runs at most once. If its error matches [ErrNotSent] it has not run and
// never will, so it is safe to repeat. After any other error it may have run.
// The caller's deadline and cancellation reach the handler's context, and so
// does the caller's death. A call fails when its server dies or restarts, and
// otherwise waits for as long as its handler takes.
//
// # Large data
//
// A long request or reply is sent from where it lies, and a reply arrives in the
// caller's own buffer. To move data without the node's buffers or limits, register
// a region on the endpoint, send its key in the request, and let the handler read
// or write it.
//
// docs/rpc.md has the limits and the wire format.
package rpc
