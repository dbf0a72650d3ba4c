package main

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rpc"
)

// openNode returns our side of a job on package rpc and, at a client, the server's handle.
func (p *process) openNode(options ...rpc.Option) (node *rpc.Node, server av.Addr) {
	node = must(rpc.Open(p.config, options...))
	p.watch(node.Endpoint())
	return node, p.serverAt(node.Endpoint())
}

// An echo makes one call. It may append the reply to room.
type echo func(request, room []byte) (reply []byte)

// openEchoNode serves calls with answer, and returns how to make one.
func (p *process) openEchoNode(answer func(request []byte) []byte) echo {
	node, server := p.openNode()
	if p.Server {
		node.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) {
			p.count(1, 0)
			return answer(r.Body), nil
		})
	}
	return func(request, room []byte) []byte { return must(node.Call(background, server, "echo", request, room)) }
}

func echoBytes(p *process) {
	call := p.openEchoNode(func(request []byte) []byte { return request })
	for range p.callees() {
		request, room := payload(p.size), make([]byte, 0, p.size)
		p.timeTrips(func() { checkLen(len(call(request, room)), p.size) })
	}
}

func echoProtobuf(p *process) {
	call := p.openEchoNode(answerProtobuf)
	for range p.callees() {
		p.timeProtobuf(call)
	}
}

// answerProtobuf writes its reply over the request.
func answerProtobuf(request []byte) []byte {
	message := new(wrapperspb.BytesValue)
	check(proto.Unmarshal(request, message))
	return must(proto.MarshalOptions{}.MarshalAppend(request[:0], message))
}

func (p *process) timeProtobuf(call echo) {
	request := wrapperspb.Bytes(payload(p.size))
	var out, in []byte
	p.timeTrips(func() {
		out = must(proto.MarshalOptions{}.MarshalAppend(out[:0], request))
		in = call(out, in[:0])
		reply := new(wrapperspb.BytesValue)
		check(proto.Unmarshal(in, reply))
		checkLen(len(reply.Value), p.size)
	})
}
