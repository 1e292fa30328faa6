// The calls that make, name and configure sockets. The descriptor itself refuses listen and accept as RDS does.

#include <asm/socket.h>

#include "rds.h"

// Linux's headers have these from 5.1.
#ifndef SO_TIMESTAMP_NEW
#define SO_TIMESTAMP_OLD SO_TIMESTAMP
#define SO_RCVTIMEO_OLD SO_RCVTIMEO
#define SO_SNDTIMEO_OLD SO_SNDTIMEO
#define SO_TIMESTAMP_NEW 63
#define SO_RCVTIMEO_NEW 66
#define SO_SNDTIMEO_NEW 67
#endif

WEFT_HIDES(socket)
WEFT_HIDES(socketpair)
WEFT_HIDES(accept)
WEFT_HIDES(accept4)
WEFT_HIDES(bind)
WEFT_HIDES(connect)
WEFT_HIDES(getsockname)
WEFT_HIDES(getpeername)
WEFT_HIDES(setsockopt)
WEFT_HIDES(getsockopt)
WEFT_HIDES(shutdown)

WEFT_PUBLIC int socket(int domain, int type, int protocol)
{
	enum { TYPE_BITS = 0xf };
	int flags = type & ~TYPE_BITS;

	// The number may be that of an RDS socket which was closed behind libc's back.
	if (domain != AF_RDS)
		return rds_assign(next_socket()(domain, type, protocol), NULL);
	if (flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC))
		return weft_as_minus_one(EINVAL);
	if ((type & TYPE_BITS) != SOCK_SEQPACKET || protocol != 0)
		return weft_as_minus_one(ESOCKTNOSUPPORT);

	int fd = next_socket()(AF_UNIX, SOCK_DGRAM | flags, 0);
	return fd < 0 ? fd : rds_create(fd, flags & SOCK_NONBLOCK);
}

WEFT_PUBLIC int socketpair(int domain, int type, int protocol, int pair[2])
{
	if (next_socketpair()(domain, type, protocol, pair) != 0)
		return -1;
	rds_assign(pair[0], NULL);
	rds_assign(pair[1], NULL);
	return 0;
}

WEFT_PUBLIC int accept(int fd, __SOCKADDR_ARG name, socklen_t *length)
{
	return rds_assign(next_accept()(fd, name, length), NULL);
}

WEFT_PUBLIC int accept4(int fd, __SOCKADDR_ARG name, socklen_t *length, int flags)
{
	return rds_assign(next_accept4()(fd, name, length, flags), NULL);
}

WEFT_PUBLIC int bind(int fd, __CONST_SOCKADDR_ARG name, socklen_t length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_bind()(fd, name, length);
	// This is where settings are read, so it takes the environment as it is now.
	return weft_as_minus_one(rds_attach(s) ?: WEFT_CALL(weft_rds_bind, &s->engine, fd, (void *)name.__sockaddr__, length));
}

WEFT_PUBLIC int connect(int fd, __CONST_SOCKADDR_ARG name, socklen_t length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_connect()(fd, name, length);
	return weft_as_minus_one(RDS_CALL(weft_rds_connect, s, (void *)name.__sockaddr__, length));
}

WEFT_PUBLIC int getsockname(int fd, __SOCKADDR_ARG name, socklen_t *length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_getsockname()(fd, name, length);
	return weft_as_minus_one(RDS_CALL(weft_rds_getname, s, false, name.__sockaddr__, length));
}

WEFT_PUBLIC int getpeername(int fd, __SOCKADDR_ARG name, socklen_t *length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_getpeername()(fd, name, length);
	return weft_as_minus_one(RDS_CALL(weft_rds_getname, s, true, name.__sockaddr__, length));
}

// The descriptor keeps the general options on which RDS does not act.
static bool is_engines(int level, int option)
{
	if (level != SOL_SOCKET)
		return true;
	switch (option) {
	case SO_TYPE:
	case SO_DOMAIN:
	case SO_SNDBUF:
	case SO_RCVBUF:
	case SO_SNDBUFFORCE:
	case SO_RCVBUFFORCE:
	case SO_SNDTIMEO_OLD:
	case SO_SNDTIMEO_NEW:
	case SO_RCVTIMEO_OLD:
	case SO_RCVTIMEO_NEW:
	case SO_TIMESTAMP_OLD:
	case SO_TIMESTAMP_NEW:
		return true;
	}
	return false;
}

WEFT_PUBLIC int setsockopt(int fd, int level, int option, const void *value, socklen_t length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s || !is_engines(level, option))
		return next_setsockopt()(fd, level, option, value, length);
	return weft_as_minus_one(RDS_CALL(weft_rds_setsockopt, s, level, option, (void *)value, length));
}

WEFT_PUBLIC int getsockopt(int fd, int level, int option, void *value, socklen_t *length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s || !is_engines(level, option))
		return next_getsockopt()(fd, level, option, value, length);
	return weft_as_minus_one(RDS_CALL(weft_rds_getsockopt, s, level, option, value, length));
}

WEFT_PUBLIC int shutdown(int fd, int how)
{
	return rds_find(fd) ? weft_as_minus_one(EOPNOTSUPP) : next_shutdown()(fd, how);
}
