// The one device context that a process's identifiers share.
#include <pthread.h>
#include <stdlib.h>

#include "rdmacm.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_pd *shared;

// A forked child cannot use its parent's context, and opens another.
static void forget_parent(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	shared = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_parent);
}

static struct ibv_pd *open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	if (!devices)
		return NULL;
	errno = ENODEV;
	struct ibv_context *context = devices[0] ? ibv_open_device(devices[0]) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	int error = errno;
	if (context && !pd)
		ibv_close_device(context);
	ibv_free_device_list(devices);
	errno = error;
	return pd;
}

struct ibv_pd *default_pd(void)
{
	pthread_mutex_lock(&lock);
	if (!shared)
		shared = open_device();
	struct ibv_pd *pd = shared;
	pthread_mutex_unlock(&lock);
	return pd;
}

WEFT_PUBLIC struct ibv_context **rdma_get_devices(int *count)
{
	struct ibv_pd *pd = default_pd();
	struct ibv_context **list = pd ? calloc(2, sizeof *list) : NULL;
	if (list)
		list[0] = pd->context;
	if (count)
		*count = list != NULL;
	return list;
}

WEFT_PUBLIC void rdma_free_devices(struct ibv_context **list)
{
	free(list);
}
