// Rsockets and enhanced connection establishment, which Weft lacks. Waiting works on ordinary descriptors.
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "../shim.h"

// Whatever its parameters, and whether it returns an int or a long, each fails alike.
#define ABSENT(name)                                  \
	WEFT_PUBLIC long name(void)                   \
	{                                             \
		return weft_as_minus_one(EOPNOTSUPP); \
	}

ABSENT(rdma_get_remote_ece)
ABSENT(rdma_set_local_ece)
ABSENT(rsocket)
ABSENT(rbind)
ABSENT(rlisten)
ABSENT(raccept)
ABSENT(rconnect)
ABSENT(rshutdown)
ABSENT(rclose)
ABSENT(rrecv)
ABSENT(rrecvfrom)
ABSENT(rrecvmsg)
ABSENT(rsend)
ABSENT(rsendto)
ABSENT(rsendmsg)
ABSENT(rread)
ABSENT(rreadv)
ABSENT(rwrite)
ABSENT(rwritev)
ABSENT(rgetpeername)
ABSENT(rgetsockname)
ABSENT(rsetsockopt)
ABSENT(rgetsockopt)
ABSENT(rfcntl)
ABSENT(riomap)
ABSENT(riounmap)
ABSENT(riowrite)

WEFT_PUBLIC int rpoll(struct pollfd *fds, nfds_t count, int timeout)
{
	return poll(fds, count, timeout);
}

WEFT_PUBLIC int rselect(int count, fd_set *readable, fd_set *writable, fd_set *exceptional, struct timeval *timeout)
{
	return select(count, readable, writable, exceptional, timeout);
}

WEFT_PUBLIC int repoll_create(int flags)
{
	return epoll_create1(flags);
}

WEFT_PUBLIC int repoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
	return epoll_ctl(epoll, operation, fd, event);
}

WEFT_PUBLIC int repoll_wait(int epoll, struct epoll_event *events, int room, int timeout)
{
	return epoll_wait(epoll, events, room, timeout);
}
