// Package routes decides which way a session's packets take. A network picks among
// equal routes by the ports, so each spare source port is a new draw among them.
//
//   - Ports bounds the spare ports of an endpoint.
//   - An OpeningSearch finds a port from which a handshake gets through.
//   - A Search finds one for a path whose route is silent or congested.
//   - A Balancer keeps the stripes of a session on different routes.
//   - PairRails gives a session its paths between hosts with several NICs.
//
// None of them sends a packet or reads a clock. Each is told the time and what has
// happened, and answers with what the session should do.
package routes

import "time"

// drawWait returns the time between a search's draws, after so many. Twelve fit
// in the first 100 ms. If none of those works, the peer is most likely not there.
func drawWait(draws int, longest time.Duration) time.Duration {
	const first, perDoubling, quick = 4 * time.Millisecond, 4, 12
	doublings := min(draws, quick)/perDoubling + max(draws-quick, 0)
	return BackOff(first, min(doublings, 16), longest)
}

// BackOff doubles a wait so many times. It stops at longest, and never shortens the wait.
func BackOff(wait time.Duration, doublings int, longest time.Duration) time.Duration {
	return max(wait, min(wait<<doublings, longest))
}
