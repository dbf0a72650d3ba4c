// Package compat has tests that run other people's software, unchanged, over
// package stream: grpc-go, net/http and hashicorp/raft. It is a module of its
// own, so that those stay out of the go.mod of programs that use udpfab.
package compat
