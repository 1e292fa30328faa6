// Has its own options for AddressSanitizer, and a race for ThreadSanitizer to turn into the status of _exit.
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

static volatile int contested;
static atomic_int written;

const char *__asan_default_options(void)
{
	return "detect_leaks=0";
}

static void *race(void *unused)
{
	contested = 1;
	atomic_store_explicit(&written, 1, memory_order_relaxed);
	return unused;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, race, NULL);
	while (!atomic_load_explicit(&written, memory_order_relaxed))
		usleep(1000);
	contested = 2;
	pthread_join(thread, NULL);
	_exit(0);
}
