// The calls that send and receive, each as the sendmsg or recvmsg that Linux makes of it.

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "loader.h"
#include "rds.h"

// What _FORTIFY_SOURCE makes of the calls. libc's own end the program if the buffer is too short.
ssize_t __read_chk(int fd, void *buf, size_t size, size_t room);
ssize_t __recv_chk(int fd, void *buf, size_t size, size_t room, int flags);
ssize_t __recvfrom_chk(int fd, void *buf, size_t size, size_t room, int flags, __SOCKADDR_ARG name, socklen_t *length);

WEFT_HIDES(send)
WEFT_HIDES(sendto)
WEFT_HIDES(sendmsg)
WEFT_HIDES(sendmmsg)
WEFT_HIDES(write)
WEFT_HIDES(writev)
WEFT_HIDES(recv)
WEFT_HIDES(recvfrom)
WEFT_HIDES(recvmsg)
WEFT_HIDES(recvmmsg)
WEFT_HIDES(read)
WEFT_HIDES(readv)
WEFT_HIDES(__read_chk)
WEFT_HIDES(__recv_chk)
WEFT_HIDES(__recvfrom_chk)

#define SECOND INT64_C(1000000000)

static int64_t now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * SECOND + t.tv_nsec;
}

static struct timespec as_timespec(int64_t nanoseconds)
{
	return (struct timespec){nanoseconds / SECOND, nanoseconds % SECOND};
}

// sleep_on is a cancellation point, and obeys SA_RESTART unless there is a timeout. It
// returns 0 to try again, or an errno. The deadline starts as 0, and is set at need.
static int sleep_on(uint32_t *futex, const struct weft_rds_call *call, int64_t *deadline)
{
	int saved_errno = errno, cancel_type;

	if (weft_exiting)
		return ESHUTDOWN;
	if (call->timeout && !*deadline)
		*deadline = now() + call->timeout;
	else if (call->timeout && now() >= *deadline)
		return ETIMEDOUT;
	struct timespec until = as_timespec(*deadline);

	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &cancel_type);
	long result = syscall(SYS_futex, futex, FUTEX_WAIT_BITSET_PRIVATE, call->ticket, call->timeout ? &until : NULL, NULL,
			      FUTEX_BITSET_MATCH_ANY);
	pthread_setcanceltype(cancel_type, NULL);
	int error = result == 0 || errno == EAGAIN ? 0 : errno;
	errno = saved_errno;
	return error;
}

static void wake(uint32_t *futex)
{
	if (__atomic_add_fetch(futex, 2, __ATOMIC_SEQ_CST) % 2)
		syscall(SYS_futex, futex, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void rds_wake_all(struct rds_socket *s)
{
	wake(&s->engine.shared.readers);
	wake(&s->engine.shared.writers);
}

// TRANSFER calls function until it has no need to wait, and yields what sendmsg or recvmsg would.
#define TRANSFER(function, s, futex, ...) ({                                                    \
	struct weft_rds_call call = {__VA_ARGS__};                                              \
	uint32_t life = __atomic_load_n(&s->life, __ATOMIC_RELAXED);                            \
	int64_t deadline = 0;                                                                   \
	int error = call.message ? 0 : EFAULT;                                                  \
	pthread_testcancel();                                                                   \
	while (!error && (error = RDS_CALL(function, s, &call)) == WEFT_RDS_WAIT) {             \
		error = sleep_on(&s->engine.shared.futex, &call, &deadline);                    \
		if (__atomic_load_n(&s->life, __ATOMIC_RELAXED) != life)                        \
			error = EBADF;                                                          \
	}                                                                                       \
	error ? weft_as_minus_one(error) : call.length;                                         \
})

static ssize_t send_message(struct rds_socket *s, const struct msghdr *message, int flags)
{
	return TRANSFER(weft_rds_sendmsg, s, writers, .message = (struct msghdr *)message, .flags = flags);
}

static ssize_t receive_message(struct rds_socket *s, int fd, struct msghdr *message, int flags)
{
	return TRANSFER(weft_rds_recvmsg, s, readers, .message = message, .fd = fd, .flags = flags);
}

static ssize_t send_to(struct rds_socket *s, const void *buf, size_t size, int flags, const void *name, socklen_t length)
{
	struct iovec part = {(void *)buf, size};
	struct msghdr message = {.msg_name = (void *)name, .msg_namelen = length, .msg_iov = &part, .msg_iovlen = 1};

	if (name && length > sizeof(struct sockaddr_storage))
		return weft_as_minus_one(EINVAL);
	return send_message(s, &message, flags);
}

static ssize_t receive_from(struct rds_socket *s, int fd, void *buf, size_t size, int flags, void *name, socklen_t *length)
{
	if (name && !length)
		return weft_as_minus_one(EFAULT);

	struct iovec part = {buf, size};
	struct msghdr message = {.msg_name = name, .msg_namelen = name ? *length : 0, .msg_iov = &part, .msg_iovlen = 1};
	ssize_t result = receive_message(s, fd, &message, flags);

	if (name && result >= 0)
		*length = message.msg_namelen;
	return result;
}

WEFT_PUBLIC ssize_t send(int fd, const void *buf, size_t size, int flags)
{
	struct rds_socket *s = rds_find(fd);

	return s ? send_to(s, buf, size, flags, NULL, 0) : next_send()(fd, buf, size, flags);
}

WEFT_PUBLIC ssize_t sendto(int fd, const void *buf, size_t size, int flags, __CONST_SOCKADDR_ARG name, socklen_t length)
{
	struct rds_socket *s = rds_find(fd);

	return s ? send_to(s, buf, size, flags, name.__sockaddr__, length) : next_sendto()(fd, buf, size, flags, name, length);
}

WEFT_PUBLIC ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct rds_socket *s = rds_find(fd);

	return s ? send_message(s, message, flags) : next_sendmsg()(fd, message, flags);
}

// Linux adds MSG_BATCH to all but the last message of these, and MSG_EOR to a write. RDS refuses both.

WEFT_PUBLIC int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_sendmmsg()(fd, messages, count, flags);
	if (count == 0)
		return 0;

	ssize_t sent = send_message(s, messages ? &messages->msg_hdr : NULL, count > 1 ? flags | MSG_BATCH : flags);
	if (sent < 0)
		return -1;
	messages->msg_len = sent;
	return 1;
}

WEFT_PUBLIC ssize_t write(int fd, const void *buf, size_t size)
{
	struct rds_socket *s = rds_verify(fd);

	return s ? send_to(s, buf, size, MSG_EOR, NULL, 0) : next_write()(fd, buf, size);
}

// any_bytes returns 1 or 0, or fails. Linux does not bring an empty vector to the socket.
static int any_bytes(const struct iovec *parts, int count)
{
	if (count < 0 || count > IOV_MAX)
		return weft_as_minus_one(EINVAL);
	for (int i = 0; i < count; i++)
		if (!parts || parts[i].iov_len)
			return 1;
	return 0;
}

WEFT_PUBLIC ssize_t writev(int fd, const struct iovec *parts, int count)
{
	struct rds_socket *s = rds_verify(fd);
	struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};

	if (!s)
		return next_writev()(fd, parts, count);
	int any = any_bytes(parts, count);
	return any > 0 ? send_message(s, &message, MSG_EOR) : any;
}

WEFT_PUBLIC ssize_t recv(int fd, void *buf, size_t size, int flags)
{
	struct rds_socket *s = rds_find(fd);

	return s ? receive_from(s, fd, buf, size, flags, NULL, NULL) : next_recv()(fd, buf, size, flags);
}

WEFT_PUBLIC ssize_t recvfrom(int fd, void *buf, size_t size, int flags, __SOCKADDR_ARG name, socklen_t *length)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_recvfrom()(fd, buf, size, flags, name, length);
	return receive_from(s, fd, buf, size, flags, name.__sockaddr__, length);
}

WEFT_PUBLIC ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	struct rds_socket *s = rds_find(fd);

	return s ? receive_message(s, fd, message, flags) : next_recvmsg()(fd, message, flags);
}

// As in Linux, the timeout is looked at only after each datagram.
WEFT_PUBLIC int recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)
{
	struct rds_socket *s = rds_find(fd);

	if (!s)
		return next_recvmmsg()(fd, messages, count, flags, timeout);
	if (timeout && (timeout->tv_sec < 0 || timeout->tv_nsec < 0 || timeout->tv_nsec >= SECOND))
		return weft_as_minus_one(EINVAL);
	if (timeout && timeout->tv_sec > INT_MAX)
		timeout = NULL;

	int64_t left = 1, deadline = timeout ? now() + timeout->tv_sec * SECOND + timeout->tv_nsec : 0;
	unsigned done = 0;

	for (; done < count && left > 0; done++) {
		ssize_t size = receive_message(s, fd, messages ? &messages[done].msg_hdr : NULL, flags & ~MSG_WAITFORONE);

		if (size < 0)
			return done ? (int)done : -1;
		messages[done].msg_len = size;
		if (flags & MSG_WAITFORONE)
			flags |= MSG_DONTWAIT;
		if (timeout) {
			left = deadline - now();
			*timeout = as_timespec(left > 0 ? left : 0);
		}
	}
	return done;
}

WEFT_PUBLIC ssize_t read(int fd, void *buf, size_t size)
{
	struct rds_socket *s = rds_verify(fd);

	if (!s)
		return next_read()(fd, buf, size);
	return size ? receive_from(s, fd, buf, size, 0, NULL, NULL) : 0;
}

WEFT_PUBLIC ssize_t readv(int fd, const struct iovec *parts, int count)
{
	struct rds_socket *s = rds_verify(fd);
	struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};

	if (!s)
		return next_readv()(fd, parts, count);
	int any = any_bytes(parts, count);
	return any > 0 ? receive_message(s, fd, &message, 0) : any;
}

WEFT_PUBLIC ssize_t __read_chk(int fd, void *buf, size_t size, size_t room)
{
	return rds_find(fd) && size <= room ? read(fd, buf, size) : next___read_chk()(fd, buf, size, room);
}

WEFT_PUBLIC ssize_t __recv_chk(int fd, void *buf, size_t size, size_t room, int flags)
{
	return rds_find(fd) && size <= room ? recv(fd, buf, size, flags) : next___recv_chk()(fd, buf, size, room, flags);
}

WEFT_PUBLIC ssize_t __recvfrom_chk(int fd, void *buf, size_t size, size_t room, int flags, __SOCKADDR_ARG name, socklen_t *length)
{
	if (rds_find(fd) && size <= room)
		return recvfrom(fd, buf, size, flags, name, length);
	return next___recvfrom_chk()(fd, buf, size, room, flags, name, length);
}
