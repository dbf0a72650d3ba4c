// Package xsk holds AF_XDP sockets, their frame memory (UMEM) and their rings.
// It is empty except on Linux.
//
// The kernel allows one UMEM on a queue, so the endpoints on a NIC share a
// [Pool], which has each queue's memory and its fill and completion rings. Each
// endpoint has a [Port]: a receiving socket on every queue, and a sending
// socket on one of them.
//
// The memory is cut into chunks. A frame takes one chunk, or several in a
// multi-buffer pool. A chunk has one holder at a time, and goes round one of
// two circles:
//
//	fill ring -> kernel -> receive ring -> Port.Recv -> Port.Refill -> fill ring
//	Port.Queue -> transmit ring -> kernel -> completion ring -> Port.Queue
package xsk
