// Package noescape passes a caller's stack memory through an interface method.
//
// The compiler assumes that such a method keeps its arguments, and moves them to
// the heap. That would cost an allocation for every work request written as a
// literal. The method that is called must not store the pointer, nor any pointer
// that it finds behind it, since the stack can move.
package noescape

import "unsafe"

// Pointer returns p, hidden from escape analysis.
//
//go:nosplit
func Pointer[T any](p *T) *T {
	address := uintptr(unsafe.Pointer(p))
	return *(**T)(unsafe.Pointer(&address))
}

// Slice returns s, hidden from escape analysis.
func Slice[T any](s []T) []T { return *Pointer(&s) }
