// What a C program may do around its verbs calls: fork, handle signals, run threads, exit.
#include "endpoint.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>

static int count_entries(const char *path)
{
	DIR *directory = opendir(path);
	int count = -2;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void fork_before_first_call(void)
{
	CHECK(count_entries("/proc/self/task") == 1);
	uint32_t *keys = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t child = fork();
	struct endpoint *e = open_loop();
	echo(e, 100);
	keys[child == 0] = e->mr->rkey;
	if (child == 0)
		exit(0);
	await_success(child);
	CHECK(keys[0] != keys[1]);
}

static void shell_after_first_call(void)
{
	struct endpoint *e = open_loop();

	for (int i = 0; i < 10; i++) {
		CHECK(system("ibv_devices | grep -q weft0") == 0);
		CHECK(WEXITSTATUS(system("exit 7")) == 7);
		echo(e, 20);
	}
}

static void check_inherited(struct endpoint *e)
{
	struct ibv_async_event event;
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *context;

	CHECK(post_send(e) == EBADF && post_recv(e) == EBADF && ibv_poll_cq(e->cq, 1, &wc) < 0);
	CHECK(ibv_get_cq_event(e->channel, &cq, &context) == -1 && errno == EBADF);
	CHECK(ibv_get_async_event(e->context, &event) == -1 && errno == EBADF);
	CHECK(!ibv_alloc_pd(e->context) && errno == EBADF);
	CHECK(ibv_destroy_qp(e->qp) == EBADF && ibv_dereg_mr(e->mr) == EBADF && ibv_close_device(e->context) == -1);
}

static atomic_bool stopping;

// It keeps Go's collector busy.
static void *churn(void *unused)
{
	struct endpoint *e = open_loop();

	while (!stopping) {
		struct ibv_cq *cq = ibv_create_cq(e->context, 4096, NULL, NULL, 0);

		CHECK(cq && ibv_destroy_cq(cq) == 0);
		echo(e, 1);
	}
	return unused;
}

static void descend(struct endpoint *inherited, int generations)
{
	pid_t child = fork();

	if (child != 0)
		return await_success(child);
	check_inherited(inherited);
	struct endpoint *own = open_loop();
	check_inherited(inherited);
	echo(own, 10);
	if (generations > 1)
		descend(own, generations - 1);
	exit(0);
}

static void handles_over_fork(void)
{
	struct endpoint *e = open_loop();
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, churn, NULL) == 0);
	for (int i = 0; i < 10; i++) {
		descend(e, 3);
		echo(e, 20);
	}
	stopping = true;
	pthread_join(thread, NULL);
}

// split forks, and connects the two processes. The child gets 0 in *child.
static struct endpoint *split(pid_t *child)
{
	int pair[2];
	uint32_t qpn;

	CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && (*child = fork()) >= 0);
	struct endpoint *e = open_endpoint();
	int fd = pair[*child == 0];
	CHECK(write(fd, &e->qp->qp_num, 4) == 4 && read(fd, &qpn, 4) == 4);
	connect_to(e, qpn);
	CHECK(write(fd, &qpn, 4) == 4 && read(fd, &qpn, 4) == 4);
	return e;
}

static void child_does_not_hide_death(void)
{
	int lifeline[2];
	pid_t peer;

	CHECK(pipe(lifeline) == 0);
	struct endpoint *e = split(&peer);
	if (peer == 0) {
		CHECK(post_send(e) == 0 && next(e).status == IBV_WC_SUCCESS);
		close(lifeline[1]);
		if (fork() == 0)
			_exit(read(lifeline[0], &peer, 1));
		raise(SIGKILL);
	}
	CHECK(post_recv(e) == 0 && next(e).status == IBV_WC_SUCCESS && waitpid(peer, NULL, 0) == peer);
	CHECK(post_send(e) == 0 && next(e).status == IBV_WC_RETRY_EXC_ERR);
}

// A busy queue pair holds its acknowledgement back, for an answer that here never comes.
static void leave_after_last_receive(void (*leave)(int))
{
	pid_t peer;
	struct endpoint *e = split(&peer);

	for (int left = 300; left > 0; left--) {
		CHECK(post_recv(e) == 0);
		if (peer == 0) {
			struct ibv_wc wc;

			do
				CHECK((wc = next(e)).status == IBV_WC_SUCCESS);
			while (wc.opcode != IBV_WC_RECV);
			if (left == 1)
				leave(0);
		}
		CHECK(post_send(e) == 0);
		if (peer != 0)
			CHECK(next(e).status == IBV_WC_SUCCESS && (left == 1 || next(e).status == IBV_WC_SUCCESS));
	}
	await_success(peer);
}

static void exit_after_last_receive(void)
{
	for (int i = 0; i < 10; i++) {
		pid_t round = fork();

		if (round == 0) {
			leave_after_last_receive(i % 2 ? exit : _exit);
			exit(0);
		}
		await_success(round);
	}
}

static volatile sig_atomic_t alarms;

static void use_much_stack(int number)
{
	volatile char large[200 << 10];

	for (size_t i = 0; i < sizeof large; i += 512)
		large[i] = number;
	alarms++;
}

static void timer_with_large_handler(void)
{
	struct endpoint *e = open_loop();
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, churn, NULL) == 0);
	// SIGALRM is held until a call returns, and the other one interrupts it.
	const int numbers[] = {SIGALRM, SIGRTMIN};
	for (int i = 0; i < 2; i++) {
		timer_t timer;

		CHECK(signal(numbers[i], use_much_stack) != SIG_ERR);
		CHECK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = numbers[i]}, &timer) == 0);
		CHECK(timer_settime(timer, 0, &(struct itimerspec){{0, 200000}, {0, 200000}}, NULL) == 0);
	}
	do
		echo(e, 200);
	while (alarms < 5000);
	stopping = true;
	pthread_join(thread, NULL);
}

static sigjmp_buf recovery;

static void recover(int number)
{
	siglongjmp(recovery, number);
}

static void process_state_is_untouched(void)
{
	struct rlimit files;
	struct sigaction action;
	sigset_t waited, mask;
	int number;

	CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
	files.rlim_cur = 256;
	CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0 && signal(SIGSEGV, recover) != SIG_ERR);
	struct endpoint *e = open_loop();
	echo(e, 200);

	CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur == 256);
	CHECK(pthread_sigmask(SIG_SETMASK, NULL, &mask) == 0 && sigisemptyset(&mask));
	for (number = 1; number < 32; number++)
		CHECK(sigaction(number, NULL, &action) == 0 && action.sa_handler == (number == SIGSEGV ? recover : SIG_DFL));

	// No other thread may take a signal that this one is to wait for.
	const int awaited[] = {SIGTERM, SIGCHLD, SIGPROF, SIGURG, SIGPIPE, SIGRTMIN};
	for (size_t i = 0; i < sizeof awaited / sizeof *awaited; i++) {
		sigemptyset(&waited);
		sigaddset(&waited, awaited[i]);
		CHECK(pthread_sigmask(SIG_BLOCK, &waited, NULL) == 0 && kill(getpid(), awaited[i]) == 0);
		echo(e, 1);
		usleep(10000); // for any thread that would take it
		CHECK(sigtimedwait(&waited, NULL, &(struct timespec){0}) == awaited[i]);
	}

	volatile char *forbidden = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(sigsetjmp(recovery, 1) == 0);
	CHECK(!ibv_reg_mr(e->pd, (void *)forbidden, 4096, 0) && errno == EFAULT);
	CHECK(sigsetjmp(recovery, 1) == SIGSEGV || (*forbidden, false));
	echo(e, 1);
}

static void note(int number)
{
	alarms += number == SIGALRM;
}

static void *wait_for_event(void *endpoint)
{
	struct endpoint *e = endpoint;
	struct ibv_cq *cq;
	void *context;

	if (ibv_get_cq_event(e->channel, &cq, &context) != 0)
		return (void *)(intptr_t)errno;
	CHECK(cq == e->cq && context == e);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

// interrupt signals a thread that waits for an event until it has ended, or many times.
static void *interrupt(struct endpoint *e, int flags)
{
	pthread_t thread;
	void *result;

	CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = note, .sa_flags = flags}, NULL) == 0);
	CHECK(pthread_create(&thread, NULL, wait_for_event, e) == 0);
	for (alarms = 0; alarms < 50 || !flags; usleep(1000)) {
		if (pthread_tryjoin_np(thread, &result) == 0)
			return result;
		pthread_kill(thread, SIGALRM);
	}
	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
	return result;
}

static void waiting_for_events(void)
{
	struct endpoint *e = open_loop();

	CHECK(ibv_req_notify_cq(e->cq, 0) == 0);
	CHECK(interrupt(e, 0) == (void *)EINTR);
	CHECK(interrupt(e, SA_RESTART) == PTHREAD_CANCELED);
	echo(e, 200);
	CHECK(wait_for_event(e) == NULL);
	CHECK(fcntl(e->channel->fd, F_SETFL, O_NONBLOCK) == 0 && wait_for_event(e) == (void *)EAGAIN);
}

static void *echo_on(void *endpoint)
{
	echo(endpoint, 20);
	return NULL;
}

static void many_threads(void)
{
	enum { THREADS = 16 };
	struct endpoint *ends[THREADS];
	pthread_t threads[THREADS];

	for (int i = 0; i < THREADS; i++)
		ends[i] = open_loop();
	for (int round = 0; round < 50; round++) {
		for (int i = 0; i < THREADS; i++)
			CHECK(pthread_create(&threads[i], NULL, echo_on, ends[i]) == 0);
		for (int i = 0; i < THREADS; i++)
			CHECK(pthread_join(threads[i], NULL) == 0);
	}
	// A signal stack that outlived each thread would leave 1,600 mappings.
	FILE *maps = fopen("/proc/self/maps", "r");
	int lines = 0;
	for (int c; (c = getc(maps)) != EOF;)
		lines += c == '\n';
	CHECK(lines < 800);
}

static void close_with_objects_left(void)
{
	int descriptors = 0;

	for (int i = 0; i < 200; i++) {
		struct endpoint *e = open_loop();

		echo(e, 1);
		CHECK(ibv_close_device(e->context) == 0 && ibv_destroy_comp_channel(e->channel) == 0);
		descriptors = descriptors ?: count_entries("/proc/self/fd");
	}
	CHECK(count_entries("/proc/self/fd") < descriptors + 10);
}

// This is how NCCL finds the library.
static void load_by_name(void)
{
	const char *names[] = {"libibverbs.so", "libibverbs.so.1"};

	for (int i = 0; i < 2; i++) {
		struct ibv_device **(*get_list)(int *) = dlvsym(dlopen(names[i], RTLD_NOW), "ibv_get_device_list", "IBVERBS_1.1");

		CHECK(get_list && get_list(NULL)[0] && strcmp(get_list(NULL)[0]->name, "weft0") == 0);
	}
	echo(open_loop(), 200);
}

static void setting_changed_by_program(void)
{
	union ibv_gid gid;

	echo(open_loop(), 200);
	CHECK(setenv("WEFT_ADDR", "127.0.0.1", 1) == 0);
	CHECK(ibv_query_gid(open_endpoint()->context, 1, 0, &gid) == 0 && memcmp(gid.raw + 12, "\x7f\0\0\1", 4) == 0);
}

SCENARIOS(SCENARIO(fork_before_first_call), SCENARIO(shell_after_first_call), SCENARIO(handles_over_fork),
	  SCENARIO(child_does_not_hide_death), SCENARIO(exit_after_last_receive), SCENARIO(timer_with_large_handler),
	  SCENARIO(process_state_is_untouched), SCENARIO(waiting_for_events), SCENARIO(many_threads),
	  SCENARIO(close_with_objects_left), SCENARIO(load_by_name), SCENARIO(setting_changed_by_program))
