//go:build dropin

package main

import "github.com/weft-rdma/weft/dropin/internal/publish"

func init() { publish.Start() }
