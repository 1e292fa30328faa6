// Package cm connects queue pairs by IP address and port, as package net does sockets.
//
// A server calls [Listen] and [Listener.Accept], and a client [Dial]. Each gets a
// [Conn], whose queue pair is ready to send. To look at a request first, and maybe
// reject it, use [Listener.Next].
//
// On weft0 a listener is a TCP port that speaks iWARP, so the other end may also be
// Linux's siw or an iWARP adapter. Two Weft processes on one host go on to use shared memory.
//
// Every method is safe for concurrent use. Errors are *net.OpError. A port that nobody
// listens on gives syscall.ECONNREFUSED, and a listener that says no a [*RejectError].
package cm
