// Package filter is the XDP program that steers datagrams to AF_XDP sockets by
// VLAN, destination address, port and context, and passes all else to the
// kernel. It is empty except on Linux.
package filter
