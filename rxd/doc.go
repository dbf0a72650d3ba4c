// Package rxd is a reliable-datagram endpoint over UDP: messages of any size,
// tags, remote memory access and atomics, with no connections to manage.
//
// # The model
//
// An [Endpoint] has one address. It names peers by handles from its address
// vector, and opens a session with each on first use. Work is an [Op]. Hand
// operations to [Endpoint.Post] and collect their entries from a completion
// queue, or run one to its end with [Endpoint.Do]. [Endpoint.Send] and
// [Endpoint.Recv] are short forms of Do.
//
// # Buffers
//
// An operation's buffers belong to the endpoint from when it is accepted until
// it completes. With the [Inject] flag they are copied, and free at once. The
// Op itself, and the Bufs and Spans slices in it, are always copied.
//
// # Progress
//
// A goroutine that waits, in Do or on a queue or counter, polls the network
// itself for a short while and then sleeps. A background goroutine takes over
// whenever nobody polls. With nothing pending an endpoint uses no CPU.
//
// Send waits for the receive of a message above EagerLimit, so two peers that
// both send one before they receive wait for each other. Post the receive first.
//
// # Guarantees
//
// Every accepted operation completes exactly once. Success means that it
// arrived, whole and once; after an error a message arrived once or not at
// all. Messages to one peer are matched in the order posted, and writes, reads
// and atomics take effect in that order, before any later message completes.
// The [Unordered] flag gives that up, so that an operation can pass others.
// A slow receiver holds its senders back and fails none, and a dead peer fails
// only its own operations. docs/guarantees.md has the details and the limits.
package rxd
