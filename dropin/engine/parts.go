//go:build dropin

package main

// Each exports the functions of its own engine.h.
import (
	_ "github.com/weft-rdma/weft/dropin/internal/afrds"
	_ "github.com/weft-rdma/weft/dropin/internal/ibv"
	_ "github.com/weft-rdma/weft/dropin/internal/rdmacm"
)
