// What package afrds exports to the interposers in shim/preload/rds*.c.
#ifndef WEFT_AFRDS_ENGINE_H
#define WEFT_AFRDS_ENGINE_H

#include <errno.h>
#include <stdint.h>
#include <sys/socket.h>

// A call that returns this sleeps as its weft_rds_call says, and is then made again.
#define WEFT_RDS_WAIT ERESTART

// This is socket.Shared, which explains it. Both languages use atomics on it.
struct weft_rds_shared {
	uint32_t readers, writers;
	uint32_t nonblocking, unsteered;
	int32_t pollers, twin;
	uint64_t options[8];
};

struct weft_rds_socket {
	struct weft_rds_shared shared;
	uint32_t handle;
	uint32_t attached; // Go has given it the handle
};

struct weft_rds_call {
	struct msghdr *message;
	int fd, flags;
	int64_t length;  // the result
	int64_t timeout; // these two are socket.Wait
	uint32_t ticket;
};

int weft_rds_attach(struct weft_rds_socket *s);
int weft_rds_bind(struct weft_rds_socket *s, int fd, void *name, socklen_t length);
int weft_rds_connect(struct weft_rds_socket *s, void *name, socklen_t length);
int weft_rds_getname(struct weft_rds_socket *s, int of_peer, void *name, socklen_t *length);
int weft_rds_setsockopt(struct weft_rds_socket *s, int level, int option, void *value, socklen_t length);
int weft_rds_getsockopt(struct weft_rds_socket *s, int level, int option, void *value, socklen_t *length);
int weft_rds_settos(struct weft_rds_socket *s);
int weft_rds_sendmsg(struct weft_rds_socket *s, struct weft_rds_call *call);
int weft_rds_recvmsg(struct weft_rds_socket *s, struct weft_rds_call *call);
int weft_rds_poll(struct weft_rds_socket *s);
int weft_rds_close(struct weft_rds_socket *s);

#endif
