//go:build !linux

package main

import "os/exec"

// Every case is skipped here, for want of namespaces.

func (t *trial) routeWithCubic()                         {}
func (t *trial) loopbackWithCubic()                      {}
func withOwnSysfs(path string, args ...string) *exec.Cmd { return exec.Command(path, args...) }
