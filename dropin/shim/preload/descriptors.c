// Tells Go's descriptors from the program's, by their marks. Nothing here allocates or takes
// a lock, since it runs in signal handlers, and between fork and its return.

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../engine/engine.h"
#include "loader.h"
#include "rds.h"

static int mark_of(int fd)
{
	int saved_errno = errno, mark = syscall(SYS_fcntl, fd, F_GETSIG);

	errno = saved_errno;
	return mark;
}

bool weft_owns(int fd)
{
	if (!weft_running())
		return false;
	int mark = mark_of(fd);
	return (mark == WEFT_DESCRIPTOR_MARK || (mark == WEFT_SHARED_MARK && !rds_is_programs_socket(fd))) && weft_running_here();
}

// Without /proc, or a descriptor to read it with, this tries every number below the limit.
static void close_chosen(unsigned first, unsigned last, bool (*chosen)(int fd))
{
	char entries[1024] __attribute__((aligned(8)));
	int saved_errno = errno;
	int directory = syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	ssize_t length;

	if (directory < 0) {
		for (unsigned fd = first, end = getdtablesize(); fd <= last && fd < end; fd++)
			if (chosen(fd))
				syscall(SYS_close, fd);
		errno = saved_errno;
		return;
	}
	while ((length = syscall(SYS_getdents64, directory, entries, sizeof entries)) > 0) {
		for (ssize_t at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen) {
			const char *name = ((struct dirent64 *)(entries + at))->d_name;
			unsigned fd = atoi(name);

			if (*name != '.' && fd >= first && fd <= last && fd != (unsigned)directory && chosen(fd))
				syscall(SYS_close, fd);
		}
	}
	syscall(SYS_close, directory);
	errno = saved_errno;
}

static bool is_programs(int fd)
{
	return !weft_owns(fd);
}

void weft_close_program_descriptors(unsigned first, unsigned last)
{
	close_chosen(first, last, is_programs);
}

static bool is_private(int fd)
{
	return mark_of(fd) == WEFT_DESCRIPTOR_MARK;
}

// A copy of a socket would keep its port taken, and hide from peers that the parent has closed it or died.
void weft_close_engine_descriptors(void)
{
	close_chosen(0, UINT_MAX, is_private);
}
