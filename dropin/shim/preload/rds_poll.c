// The kernel does the polling. These only tell the engine that a socket's readiness is
// wanted, since it saves itself the upkeep while the program waits in recv instead.

#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "rds.h"

// glibc 2.36 declares that poll does not read its list.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask, size_t room);

WEFT_HIDES(poll)
WEFT_HIDES(ppoll)
WEFT_HIDES(select)
WEFT_HIDES(pselect)
WEFT_HIDES(epoll_ctl)
WEFT_HIDES(__poll_chk)
WEFT_HIDES(__ppoll_chk)

static void watch(struct rds_socket *s)
{
	__atomic_add_fetch(&s->engine.shared.pollers, 1, __ATOMIC_SEQ_CST);
	if (__atomic_load_n(&s->engine.shared.unsteered, __ATOMIC_SEQ_CST))
		WEFT_CALL(weft_rds_poll, &s->engine);
}

// A watch that is never ended, for want of room here or because its call never returns, costs only speed.
struct watches {
	unsigned count;
	struct {
		struct rds_socket *socket;
		uint32_t life;
	} all[32];
};

static void add(struct watches *w, int fd)
{
	struct rds_socket *s = rds_find(fd);
	bool has_room = w->count < sizeof w->all / sizeof *w->all;

	// The count must not grow with every call.
	if (!s || (!has_room && __atomic_load_n(&s->engine.shared.pollers, __ATOMIC_SEQ_CST) > INT16_MAX))
		return;
	watch(s);
	if (has_room) {
		w->all[w->count].socket = s;
		w->all[w->count++].life = __atomic_load_n(&s->life, __ATOMIC_RELAXED);
	}
}

static int end(struct watches *w, int result)
{
	for (unsigned i = 0; i < w->count; i++)
		if (__atomic_load_n(&w->all[i].socket->life, __ATOMIC_RELAXED) == w->all[i].life)
			__atomic_sub_fetch(&w->all[i].socket->engine.shared.pollers, 1, __ATOMIC_SEQ_CST);
	return result;
}

static void watch_list(struct watches *w, const struct pollfd *fds, nfds_t count)
{
	w->count = 0;
	for (nfds_t i = 0; rds_end() && fds && i < count; i++)
		if (fds[i].events & (POLLIN | POLLRDNORM))
			add(w, fds[i].fd);
}

// The set may be longer than an fd_set, which FD_ISSET would not allow.
static void watch_set(struct watches *w, int count, const fd_set *set)
{
	const unsigned long *words = (const unsigned long *)set;

	w->count = 0;
	for (int fd = 0; set && fd < count && (unsigned)fd < rds_end(); fd++)
		if (words[fd / NFDBITS] >> fd % NFDBITS & 1)
			add(w, fd);
}

WEFT_PUBLIC int poll(struct pollfd *fds, nfds_t count, int timeout)
{
	struct watches w;

	watch_list(&w, fds, count);
	return end(&w, next_poll()(fds, count, timeout));
}

WEFT_PUBLIC int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	struct watches w;

	watch_list(&w, fds, count);
	return end(&w, next_ppoll()(fds, count, timeout, mask));
}

WEFT_PUBLIC int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room)
{
	return count <= room / sizeof *fds ? poll(fds, count, timeout) : next___poll_chk()(fds, count, timeout, room);
}

WEFT_PUBLIC int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask, size_t room)
{
	return count <= room / sizeof *fds ? ppoll(fds, count, timeout, mask) : next___ppoll_chk()(fds, count, timeout, mask, room);
}

WEFT_PUBLIC int select(int count, fd_set *readable, fd_set *writable, fd_set *urgent, struct timeval *timeout)
{
	struct watches w;

	watch_set(&w, count, readable);
	return end(&w, next_select()(count, readable, writable, urgent, timeout));
}

WEFT_PUBLIC int pselect(int count, fd_set *readable, fd_set *writable, fd_set *urgent, const struct timespec *timeout,
			const sigset_t *mask)
{
	struct watches w;

	watch_set(&w, count, readable);
	return end(&w, next_pselect()(count, readable, writable, urgent, timeout, mask));
}

WEFT_PUBLIC int epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
	struct rds_socket *s = rds_find(fd);
	int result = next_epoll_ctl()(epoll, operation, fd, event);

	if (s && result == 0 && operation == EPOLL_CTL_ADD)
		watch(s);
	else if (s && result == 0 && operation == EPOLL_CTL_DEL)
		__atomic_sub_fetch(&s->engine.shared.pollers, 1, __ATOMIC_SEQ_CST);
	return result;
}
