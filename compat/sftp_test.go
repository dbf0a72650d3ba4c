package compat

import (
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"net"

	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"

	"github.com/udpfab/udpfab/stream"
)

func hostKey() ssh.Signer {
	signer, _ := ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	return signer
}

func serveSFTP(ln net.Listener, stop <-chan struct{}) error {
	cfg, files := &ssh.ServerConfig{NoClientAuth: true}, sftp.InMemHandler()
	cfg.AddHostKey(hostKey())
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			go serveSSH(c, cfg, files)
		}
	}()
	<-stop
	return ln.Close()
}

func serveSSH(c net.Conn, cfg *ssh.ServerConfig, files sftp.Handlers) {
	_, channels, requests, err := ssh.NewServerConn(c, cfg)
	if err != nil {
		return
	}
	go ssh.DiscardRequests(requests)
	for offer := range channels {
		channel, requests, err := offer.Accept()
		if err != nil {
			return
		}
		go func() {
			for r := range requests {
				_ = r.Reply(r.Type == "subsystem", nil)
			}
		}()
		go func() { _ = errors.Join(sftp.NewRequestServer(channel, files).Serve(), channel.Close()) }()
	}
}

// An sftpStore connects again after a put has failed, since SSH does not.
type sftpStore struct {
	addr  string
	conn  *ssh.Client
	files *sftp.Client
}

func connectSFTP(addr string) (keeper, error) {
	s := &sftpStore{addr: addr}
	return s, s.connect()
}

func (s *sftpStore) connect() error {
	c, err := stream.Dial(context.Background(), s.addr)
	if err != nil {
		return err
	}
	conn, channels, requests, err := ssh.NewClientConn(c, s.addr, &ssh.ClientConfig{HostKeyCallback: ssh.FixedHostKey(hostKey().PublicKey())})
	if err != nil {
		return err
	}
	s.conn = ssh.NewClient(conn, channels, requests)
	files, err := sftp.NewClient(s.conn, sftp.UseConcurrentWrites(true))
	if err == nil {
		s.files = files
	}
	return err
}

func (s *sftpStore) put(key string, value []byte) error {
	f, err := s.files.Create("/" + key)
	if err != nil {
		return errors.Join(err, s.connect())
	}
	_, err = f.Write(value)
	return errors.Join(err, f.Close())
}

func (s *sftpStore) get(key string) ([]byte, error) {
	f, err := s.files.Open("/" + key)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(f)
}

func (s *sftpStore) Close() error { return errors.Join(s.files.Close(), s.conn.Close()) }
