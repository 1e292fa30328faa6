// Which descriptors are RDS sockets. Nothing here takes a lock.

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rds.h"

enum { MAX_FD = 1 << 20, MAX_SOCKETS = 1 << 16 };

struct rds_socket **rds_by_fd;
unsigned rds_fd_end;

static struct {
	struct rds_socket *by_fd[MAX_FD];
	ino_t inodes[MAX_FD];
	struct rds_socket sockets[MAX_SOCKETS];
} *table;

static pid_t owner; // the child of a vfork shares the table, but not the descriptors

// socket_inode returns 0 unless fd is a socket.
static ino_t socket_inode(int fd)
{
	int saved_errno = errno;
	struct stat status;
	bool is_socket = fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode);

	errno = saved_errno;
	return is_socket ? status.st_ino : 0;
}

static void note_inode(int fd)
{
	__atomic_store_n(&table->inodes[fd], socket_inode(fd), __ATOMIC_RELAXED);
}

static bool is_stale(int fd)
{
	return socket_inode(fd) != __atomic_load_n(&table->inodes[fd], __ATOMIC_RELAXED);
}

bool rds_is_programs_socket(int fd)
{
	if (!socket_inode(fd))
		return false;
	if (rds_verify(fd))
		return true;
	for (unsigned other = 0; other < rds_end(); other++) {
		struct rds_socket *s = rds_find(other);

		if (s && s->engine.handle != UINT32_MAX && (int)s->engine.shared.twin == fd + 1)
			return false;
	}
	return true;
}

// The copy of a bound socket would show the parent's readiness, and keep it in the parent's
// epoll sets. It is swapped for one that has hung up, so a poll returns and the next call fails.
static void hang_up(int fd)
{
	int dead = syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET, 0);

	syscall(SYS_dup3, dead, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
	syscall(SYS_close, dead);
	note_inode(fd);
}

static void disown(int fd, struct rds_socket *s)
{
	if (!is_stale(fd))
		hang_up(fd);
	if (s->engine.handle != UINT32_MAX)
		syscall(SYS_close, s->engine.shared.twin - 1);
	s->engine.handle = UINT32_MAX;
	s->engine.shared.unsteered = false;
}

static void after_fork(void)
{
	int saved_errno = errno;

	owner = getpid();
	for (unsigned fd = 0; fd < rds_fd_end; fd++) {
		struct rds_socket *s = rds_by_fd[fd];

		if (s && s->engine.shared.twin)
			disown(fd, s);
		else if (s)
			s->engine.attached = false;
	}
	errno = saved_errno;
}

static void make_table(void)
{
	void *memory = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (memory == MAP_FAILED)
		return;
	table = memory;
	rds_by_fd = table->by_fd;
	owner = getpid();
	pthread_atfork(NULL, NULL, after_fork);
}

static int refuse(int fd, int error)
{
	syscall(SYS_close, fd);
	return weft_as_minus_one(error);
}

static struct rds_socket *claim(void)
{
	for (struct rds_socket *s = table->sockets; s < table->sockets + MAX_SOCKETS; s++) {
		uint32_t life = __atomic_load_n(&s->life, __ATOMIC_RELAXED);

		if (life % 2 == 0 && __atomic_compare_exchange_n(&s->life, &life, life + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
			return s;
	}
	return NULL;
}

int rds_create(int fd, bool nonblocking)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct rds_socket *s;

	pthread_once(&once, make_table);
	if (!table)
		return refuse(fd, ENOMEM);
	if (fd >= MAX_FD || !(s = claim()))
		return refuse(fd, EMFILE);
	// The futexes keep counting, for the sake of a call that is still on its way to sleep.
	s->engine = (struct weft_rds_socket){
		.shared = {.readers = s->engine.shared.readers, .writers = s->engine.shared.writers, .nonblocking = nonblocking},
		.handle = UINT32_MAX,
	};
	return rds_assign(fd, s);
}

static void release(struct rds_socket *s)
{
	if (__atomic_sub_fetch(&s->descriptors, 1, __ATOMIC_SEQ_CST) > 0)
		return;
	if (s->engine.attached && s->engine.handle != UINT32_MAX && WEFT_CALL(weft_rds_close, &s->engine) != 0)
		return; // a signal handler has interrupted Go, which keeps the socket until exit
	__atomic_add_fetch(&s->life, 1, __ATOMIC_SEQ_CST);
	rds_wake_all(s);
}

int rds_assign(int fd, struct rds_socket *s)
{
	if (fd < 0 || (!s && !rds_find(fd)) || getpid() != owner)
		return fd;
	if (fd >= MAX_FD)
		return refuse(fd, EMFILE);
	if (s) {
		__atomic_add_fetch(&s->descriptors, 1, __ATOMIC_SEQ_CST);
		note_inode(fd);
	}
	struct rds_socket *old = __atomic_exchange_n(&rds_by_fd[fd], s, __ATOMIC_SEQ_CST);
	for (unsigned end = rds_end(); end <= (unsigned)fd;)
		__atomic_compare_exchange_n(&rds_fd_end, &end, fd + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_ACQUIRE);
	if (old)
		release(old);
	return fd;
}

struct rds_socket *rds_confirm(int fd, struct rds_socket *s)
{
	if (!is_stale(fd))
		return s;
	rds_assign(fd, NULL);
	return NULL;
}

int rds_attach(struct rds_socket *s)
{
	return WEFT_START_CALL(weft_rds_attach, &s->engine);
}
