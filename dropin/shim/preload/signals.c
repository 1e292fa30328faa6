// A signal that arrives while a thread is in Go would run its handler on a goroutine's
// stack, which is tiny. So once Go is loaded every handler gets SA_ONSTACK, and every
// thread that calls Go gets a signal stack as large as an ordinary one.
//
// Nor can a handler that has interrupted Go call it again, or count on it to finish at exit.
// So the signals that programs end by are held until the call returns, as for a system call.

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../shim.h"
#include "signals.h"

enum { SIGNAL_STACK_SIZE = 8 << 20 };

// Faults cannot wait, and profilers want to see where the thread was.
enum { HOLDABLE = 1 << SIGHUP | 1 << SIGINT | 1 << SIGQUIT | 1 << SIGTERM | 1 << SIGALRM | 1 << SIGUSR1 | 1 << SIGUSR2, HOLDABLE_END = 32 };

static bool handlers_need_stack;

static struct sigaction wanted[HOLDABLE_END]; // what the program installed, where the kernel has run_or_hold
static siginfo_t held_info[HOLDABLE_END];
WEFT_THREAD_LOCAL unsigned weft_held;

static bool is_handler(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

WEFT_HIDES(sigaction)

static bool is_holdable(int number)
{
	return number > 0 && number < HOLDABLE_END && HOLDABLE >> number & 1;
}

static void run_or_hold(int number, siginfo_t *info, void *context)
{
	// A call may wait for ever, as for an event that is never acknowledged, so a user's second try goes through.
	bool insists = (number == SIGINT || number == SIGTERM) && weft_held >> number & 1;

	if (weft_thread != WEFT_THREAD_IN_GO || insists)
		return wanted[number].sa_sigaction(number, info, context);
	held_info[number] = *info;
	__atomic_or_fetch(&weft_held, 1U << number, __ATOMIC_SEQ_CST);
	if (wanted[number].sa_flags & SA_RESETHAND) // its one turn is still to come
		sigaction(number, &wanted[number], NULL);
}

void weft_raise_held(void)
{
	for (int number = 1; number < HOLDABLE_END; number++)
		if (__atomic_fetch_and(&weft_held, ~(1U << number), __ATOMIC_SEQ_CST) >> number & 1)
			syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), number, &held_info[number]);
}

WEFT_PUBLIC int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction adapted, before = wanted[is_holdable(number) ? number : 0];

	if (action && is_handler(action) && __atomic_load_n(&handlers_need_stack, __ATOMIC_SEQ_CST)) {
		adapted = *action;
		adapted.sa_flags |= SA_ONSTACK;
		if (is_holdable(number)) {
			if (action->sa_sigaction != run_or_hold) // as sigset or a raw call may have told the program
				wanted[number] = *action;
			adapted.sa_sigaction = run_or_hold;
			adapted.sa_flags |= SA_SIGINFO;
		}
		action = &adapted;
	}
	int result = next_sigaction()(number, action, old);
	if (result == 0 && old && old->sa_sigaction == run_or_hold) {
		old->sa_sigaction = before.sa_sigaction;
		old->sa_flags &= before.sa_flags | ~SA_SIGINFO;
	}
	return result;
}

// adapt passes a handler that is already installed through sigaction.
static void adapt(int number)
{
	struct sigaction action;

	if (sigaction(number, NULL, &action) == 0 && is_handler(&action))
		sigaction(number, &action, NULL);
}

// These reach the kernel by a way of their own. The signal is blocked until its handler is adapted.
static sighandler_t install(sighandler_t (*next)(int, sighandler_t), int number, sighandler_t handler)
{
	sigset_t all, mask;

	if (!__atomic_load_n(&handlers_need_stack, __ATOMIC_SEQ_CST))
		return next(number, handler);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	sighandler_t old = next(number, handler);
	if ((void *)old == (void *)run_or_hold)
		old = wanted[number].sa_handler;
	if (old != SIG_ERR)
		adapt(number);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	return old;
}

#define INSTALLER(name)                                                 \
	WEFT_HIDES(name)                                                \
	WEFT_PUBLIC sighandler_t name(int number, sighandler_t handler) \
	{                                                               \
		return install(next_##name(), number, handler);         \
	}

sighandler_t bsd_signal(int number, sighandler_t handler);

INSTALLER(signal)
INSTALLER(bsd_signal)
INSTALLER(sysv_signal)
INSTALLER(__sysv_signal)

static bool lies_in(void *library, const struct sigaction *action)
{
	Dl_info info;
	void *holder;

	return is_handler(action) && dladdr1((void *)action->sa_handler, &info, &holder, RTLD_DL_LINKMAP) && holder == library;
}

void *weft_dlopen_go(const char *path)
{
	static struct sigaction before[NSIG]; // the loader's lock guards it
	sigset_t all, mask;
	void *map;

	__atomic_store_n(&handlers_need_stack, true, __ATOMIC_SEQ_CST);
	for (int number = 1; number < NSIG; number++) {
		adapt(number);
		sigaction(number, NULL, &before[number]);
	}
	// Go's threads start with the mask that it finds here.
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	if (library && dlinfo(library, RTLD_DI_LINKMAP, &map) == 0) {
		for (int number = 1; number < NSIG; number++) {
			struct sigaction now;

			if (sigaction(number, NULL, &now) == 0 && lies_in(map, &now))
				sigaction(number, &before[number], NULL);
		}
	}
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	return library;
}

void *weft_give_signal_stack(void)
{
	stack_t stack;
	size_t guard = getpagesize();

	if (sigaltstack(NULL, &stack) != 0 || !(stack.ss_flags & SS_DISABLE))
		return NULL;
	char *memory = mmap(NULL, SIGNAL_STACK_SIZE, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
	if (memory == MAP_FAILED)
		return NULL; // Go supplies a small one
	mprotect(memory, guard, PROT_NONE);
	sigaltstack(&(stack_t){.ss_sp = memory + guard, .ss_size = SIGNAL_STACK_SIZE - guard}, NULL);
	return memory;
}

void weft_take_signal_stack(void *memory)
{
	// Disabling fails in a thread that exits from a handler, and so stands on this stack.
	if (memory && sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) == 0)
		munmap(memory, SIGNAL_STACK_SIZE);
}
