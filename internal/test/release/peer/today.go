package main

import "github.com/udpfab/udpfab/rxd"

// Today's side asks for what the release lacks, and must do without it.
func init() { config.Paths, flags = 4, rxd.Unordered }
