//go:build dropin

// Package ibv is libibverbs on package verbs: it translates C's structures, and holds no RDMA logic.
package ibv
