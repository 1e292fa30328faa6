// The calls that copy, close and adjust descriptors.

#include <fcntl.h>
#include <linux/rds.h>
#include <linux/sockios.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "loader.h"
#include "rds.h"

// glibc has these from 2.34. With an older one, only a program that probes for them gets here.
#if !__GLIBC_PREREQ(2, 34)
int close_range(unsigned first, unsigned last, int flags);
void closefrom(int first);
#endif
#ifndef CLOSE_RANGE_UNSHARE
#define CLOSE_RANGE_UNSHARE (1U << 1)
#endif

// Linux's headers have these from 5.1.
#ifndef SIOCRDSSETTOS
#define SIOCRDSSETTOS SIOCPROTOPRIVATE
#define SIOCRDSGETTOS (SIOCPROTOPRIVATE + 1)
#endif

WEFT_HIDES(close)
WEFT_HIDES(fclose)
WEFT_HIDES(close_range)
WEFT_HIDES(closefrom)
WEFT_HIDES(dup)
WEFT_HIDES(dup2)
WEFT_HIDES(dup3)
WEFT_HIDES(fcntl)
WEFT_HIDES(fcntl64)
WEFT_HIDES(ioctl)

// A daemon closes every descriptor. Go would go on to use the numbers, by then the program's files.
WEFT_PUBLIC int close(int fd)
{
	if (weft_owns(fd))
		return 0;
	if (rds_find(fd))
		rds_assign(fd, NULL);
	return next_close()(fd);
}

// stdio closes its descriptor by a way of its own.
WEFT_PUBLIC int fclose(FILE *file)
{
	int saved_errno = errno;

	if (rds_end())
		rds_assign(fileno(file), NULL);
	errno = saved_errno;
	return next_fclose()(file);
}

static void forget_range(unsigned first, unsigned last)
{
	for (unsigned fd = first; fd <= last && fd < rds_end(); fd++)
		rds_assign(fd, NULL);
}

WEFT_PUBLIC int close_range(unsigned first, unsigned last, int flags)
{
	if (!next_close_range())
		return weft_as_minus_one(ENOSYS);
	if (flags & ~CLOSE_RANGE_UNSHARE || first > last)
		return next_close_range()(first, last, flags);
	forget_range(first, last);
	if (!weft_running_here())
		return next_close_range()(first, last, flags);
	if (flags && next_close_range()(~0U, ~0U, flags) != 0) // only unshares
		return -1;
	weft_close_program_descriptors(first, last);
	return 0;
}

WEFT_PUBLIC void closefrom(int first)
{
	forget_range(first < 0 ? 0 : first, ~0U);
	if (weft_running_here())
		return weft_close_program_descriptors(first < 0 ? 0 : first, ~0U);
	if (next_closefrom())
		return next_closefrom()(first);
	for (int fd = first, end = getdtablesize(); fd < end; fd++)
		next_close()(fd);
}

WEFT_PUBLIC int dup(int fd)
{
	return rds_assign(next_dup()(fd), rds_verify(fd));
}

// The error is not EBUSY, at which programs try again.
static int refuse_to_replace(const char *call, int fd)
{
	if (!weft_log_is_off())
		dprintf(STDERR_FILENO, "weft: %s: descriptor %d is Weft's; choose another number, or take it before the first RDMA call\n", call, fd);
	return weft_as_minus_one(EBADF);
}

WEFT_PUBLIC int dup2(int fd, int copy)
{
	if (fd != copy && weft_owns(copy))
		return refuse_to_replace("dup2", copy);
	return rds_assign(next_dup2()(fd, copy), rds_verify(fd));
}

WEFT_PUBLIC int dup3(int fd, int copy, int flags)
{
	if (fd != copy && weft_owns(copy))
		return refuse_to_replace("dup3", copy);
	return rds_assign(next_dup3()(fd, copy, flags), rds_verify(fd));
}

static void set_nonblocking(struct rds_socket *s, bool nonblocking)
{
	__atomic_store_n(&s->engine.shared.nonblocking, nonblocking, __ATOMIC_RELAXED);
}

static int after_fcntl(int result, int fd, int command, void *argument)
{
	struct rds_socket *s = rds_verify(fd);

	if (s && (command == F_DUPFD || command == F_DUPFD_CLOEXEC))
		return rds_assign(result, s);
	if (s && command == F_SETFL && result == 0)
		set_nonblocking(s, (long)argument & O_NONBLOCK);
	return result;
}

// Like libc, this takes a word whether or not the caller has passed one.
#define ARGUMENT_AFTER(last) ({                         \
	va_list list_;                                  \
	va_start(list_, last);                          \
	void *argument_ = va_arg(list_, void *);        \
	va_end(list_);                                  \
	argument_;                                      \
})

WEFT_PUBLIC int fcntl(int fd, int command, ...)
{
	void *argument = ARGUMENT_AFTER(command);

	return after_fcntl(next_fcntl()(fd, command, argument), fd, command, argument);
}

WEFT_PUBLIC int fcntl64(int fd, int command, ...)
{
	void *argument = ARGUMENT_AFTER(command);

	return after_fcntl(next_fcntl64()(fd, command, argument), fd, command, argument);
}

WEFT_PUBLIC int ioctl(int fd, unsigned long request, ...)
{
	void *argument = ARGUMENT_AFTER(request);
	struct rds_socket *s = rds_verify(fd);

	switch (s ? (unsigned)request : 0) {
	case SIOCRDSSETTOS:
		return weft_as_minus_one(argument ? RDS_CALL(weft_rds_settos, s) : EFAULT);
	case SIOCRDSGETTOS:
		if (argument)
			*(uint8_t *)argument = 0;
		return weft_as_minus_one(argument ? 0 : EFAULT);
	case SIOCINQ:
	case SIOCOUTQ:
		return weft_as_minus_one(ENOTTY);
	case FIONBIO:
		if (next_ioctl()(fd, request, argument) != 0)
			return -1;
		set_nonblocking(s, *(int *)argument);
		return 0;
	}
	return next_ioctl()(fd, request, argument);
}
