package compat

import (
	"context"
	"net"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/udpfab/udpfab/stream"
)

func serveRedis(ln net.Listener, stop <-chan struct{}) error {
	server, err := miniredis.Run()
	if err != nil {
		return err
	}
	defer server.Close()
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			server.Server().ServeConn(c)
		}
	}()
	<-stop
	return ln.Close()
}

type redisStore struct{ *redis.Client }

func connectRedis(addr string) (keeper, error) {
	return redisStore{redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: patience, Dialer: new(stream.Dialer).DialContext})}, nil
}

func (s redisStore) put(key string, value []byte) error {
	return s.Set(context.Background(), key, value, 0).Err()
}

func (s redisStore) get(key string) ([]byte, error) { return s.Get(context.Background(), key).Bytes() }
