// What the interposers for AF_RDS share.
//
// An RDS descriptor is a real Unix datagram socket, whose readiness the engine steers. So
// the kernel does poll, select and epoll, and keeps the descriptor's flags and the options
// that RDS ignores. For any other descriptor an interposer costs a comparison.
#ifndef WEFT_RDS_H
#define WEFT_RDS_H

#include "../../internal/afrds/engine.h"
#include "../shim.h"

#pragma GCC visibility push(hidden)

// Sockets are never unmapped, so a call that races with close finds a stale one at worst.
struct rds_socket {
	struct weft_rds_socket engine;
	uint32_t descriptors;
	uint32_t life; // odd while it is in use
};

extern struct rds_socket **rds_by_fd;
extern unsigned rds_fd_end; // above every RDS descriptor that there has been

static inline unsigned rds_end(void)
{
	return __atomic_load_n(&rds_fd_end, __ATOMIC_ACQUIRE);
}

// rds_find returns NULL unless fd is an RDS socket.
static inline struct rds_socket *rds_find(int fd)
{
	return __builtin_expect((unsigned)fd < rds_end(), 0) ? __atomic_load_n(&rds_by_fd[fd], __ATOMIC_ACQUIRE) : NULL;
}

// rds_confirm returns s, or forgets fd and returns NULL if that is no longer its descriptor.
struct rds_socket *rds_confirm(int fd, struct rds_socket *s);

// rds_verify is rds_find at the price of a system call for an RDS socket. It notices one that was
// closed behind libc's back, whose number may be any file's by now. Calls that only a socket takes
// do without, since the calls that make sockets clear their numbers.
static inline struct rds_socket *rds_verify(int fd)
{
	struct rds_socket *s = rds_find(fd);

	return s ? rds_confirm(fd, s) : NULL;
}

// rds_is_programs_socket reports whether fd is a socket, and not the engine's copy of one, which has the same mark.
bool rds_is_programs_socket(int fd);

// rds_create makes a socket of a new descriptor. It returns that, or closes it and fails.
int rds_create(int fd, bool nonblocking);

// rds_assign notes that fd now stands for s, or for no socket, and returns as rds_create
// does. A socket that loses its last descriptor is closed.
int rds_assign(int fd, struct rds_socket *s);

// rds_attach gives a socket its half in Go, which is left until a call needs it: a
// program that forks after socket then has no runtime to lose. It returns 0 or an errno.
int rds_attach(struct rds_socket *s);

// rds_wake_all ends the sleep of every call on s.
void rds_wake_all(struct rds_socket *s);

#pragma GCC visibility pop

// RDS_CALL is WEFT_CALL for a function whose first argument is a socket.
#define RDS_CALL(function, s, ...) ({                                                           \
	int failure_ = __atomic_load_n(&(s)->engine.attached, __ATOMIC_ACQUIRE) ? 0 : rds_attach(s); \
	failure_ ? failure_ : WEFT_CALL(function, &(s)->engine, ##__VA_ARGS__);                 \
})

#endif
