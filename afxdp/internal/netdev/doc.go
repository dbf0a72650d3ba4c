// Package netdev asks the kernel about a network interface and the NICs below
// it, and follows its state, routes and neighbours. It is empty except on Linux.
package netdev
