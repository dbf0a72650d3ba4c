package tlsauth

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"time"
)

// A Handshake is one side of a TLS handshake and of the two messages that follow
// it: a request from the side that dialled, and the answer.
//
// crypto/tls can only block on a connection, so it runs on a goroutine, which
// Step resumes. Close may be called at any time, and the other methods one at a time.
type Handshake struct {
	conn    *tls.Conn
	proof   *Proof
	pipe    pipe
	request []byte // nil unless we have dialled
	started bool
	cancel  context.CancelFunc
}

// Progress is what a Step came to.
type Progress struct {
	Output  []byte   // for the peer; after a Failure it may hold an alert
	Done    bool     // no Step may follow
	Failure *Failure // only once Done

	// These are set once it is Done without a Failure.
	Message []byte // the peer's
	Proof   *Proof
}

// Dial returns the side that proves the peer to have a name, and sends it a request.
// Unless client is nil, the request is a question to the client of that earlier handshake.
// That client will do as well as a peer with the name, since it need have no name at all.
func (p *Policy) Dial(local, remote netip.AddrPort, name string, client *Proof, request []byte) *Handshake {
	cfg := p.client.Clone()
	cfg.ServerName = name
	if client != nil {
		cfg.InsecureSkipVerify, cfg.VerifyPeerCertificate = true, nil
		cfg.VerifyConnection = func(state tls.ConnectionState) error {
			if client.isOfSamePeer(&state) {
				return nil
			}
			return p.verifyAsServer(state, name)
		}
	}
	h := newHandshake(local, remote)
	h.proof.watch(cfg)
	h.conn, h.request = tls.Client(&h.pipe, cfg), request
	return h
}

// Accept returns the side that reads a request, which the caller may then Answer. Its
// settings are made only now, so that NewPolicy takes a Config that can only dial.
func (p *Policy) Accept(local, remote netip.AddrPort) *Handshake {
	h := newHandshake(local, remote)
	h.conn = tls.Server(&h.pipe, &tls.Config{
		EncryptedClientHelloKeys: p.given.EncryptedClientHelloKeys, GetEncryptedClientHelloKeys: p.given.GetEncryptedClientHelloKeys,
		SessionTicketsDisabled: true,
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			c, err := serverConfig(p.given, hello)
			if err == nil {
				h.proof.hello = hello
				h.proof.watch(c)
			}
			return c, err
		},
	})
	return h
}

func newHandshake(local, remote netip.AddrPort) *Handshake {
	ctx, cancel := context.WithCancel(context.Background())
	return &Handshake{cancel: cancel, proof: new(Proof), pipe: pipe{
		ctx: ctx, local: local, remote: remote,
		resume: make(chan []byte, 1), paused: make(chan Progress, 1),
	}}
}

// Step gives TLS the peer's next bytes, and waits until it needs more or is done.
// That takes milliseconds, and whatever time the Config's callbacks take.
func (h *Handshake) Step(input []byte) Progress {
	if h.started {
		h.pipe.resume <- input
	} else {
		h.started, h.pipe.input = true, input
		go func() { h.pipe.pause(h.run()) }()
	}
	return <-h.pipe.paused
}

// maxMessage is several times what the parameters of a session can take.
const maxMessage = 4096

// run takes the handshake as far as the peer's message.
func (h *Handshake) run() Progress {
	if err := h.conn.HandshakeContext(h.pipe.ctx); err != nil {
		return Progress{Done: true, Failure: explain(err)}
	}
	if h.request != nil {
		h.writeMessage(h.request)
	}
	var size uint16
	if err := binary.Read(h.conn, binary.LittleEndian, &size); err != nil {
		return Progress{Done: true, Failure: explain(err)}
	}
	if size > maxMessage {
		return Progress{Done: true, Failure: Fail(Other, "it speaks another protocol inside TLS")}
	}
	message := make([]byte, size)
	if _, err := io.ReadFull(h.conn, message); err != nil {
		return Progress{Done: true, Failure: explain(err)}
	}
	h.proof.State = h.conn.ConnectionState()
	return Progress{Done: true, Message: message, Proof: h.proof}
}

// Answer returns the bytes that carry the answer to the request. It does not block.
func (h *Handshake) Answer(message []byte) []byte {
	h.writeMessage(message)
	return h.pipe.output
}

// Close ends the handshake, and cancels the context that its callbacks were given.
// A Step that is under way returns once they have.
func (h *Handshake) Close() { h.cancel() }

func (h *Handshake) writeMessage(message []byte) {
	framed := append(binary.LittleEndian.AppendUint16(nil, uint16(len(message))), message...)
	_, _ = h.conn.Write(framed) // The pipe takes everything.
}

// A pipe is the connection that crypto/tls sees. A Read with nothing to give
// ends the current Step, and waits for the next.
type pipe struct {
	ctx           context.Context
	local, remote netip.AddrPort
	input, output []byte
	resume        chan []byte
	paused        chan Progress
}

func (p *pipe) pause(progress Progress) {
	progress.Output, p.output = p.output, nil
	p.paused <- progress
}

func (p *pipe) Read(b []byte) (int, error) {
	for len(p.input) == 0 {
		if err := p.ctx.Err(); err != nil {
			return 0, err
		}
		p.pause(Progress{})
		select {
		case p.input = <-p.resume:
		case <-p.ctx.Done():
		}
	}
	n := copy(b, p.input)
	p.input = p.input[n:]
	return n, nil
}

func (p *pipe) Write(b []byte) (int, error) {
	p.output = append(p.output, b...)
	return len(b), nil
}

func (p *pipe) LocalAddr() net.Addr  { return net.UDPAddrFromAddrPort(p.local) }
func (p *pipe) RemoteAddr() net.Addr { return net.UDPAddrFromAddrPort(p.remote) }

// The caller of Step keeps the time, and ends the handshake by Handshake.Close.

func (*pipe) Close() error                     { return nil }
func (*pipe) SetDeadline(time.Time) error      { return nil }
func (*pipe) SetReadDeadline(time.Time) error  { return nil }
func (*pipe) SetWriteDeadline(time.Time) error { return nil }
