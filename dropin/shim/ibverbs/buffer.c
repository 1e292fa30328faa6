// The buffers of newer releases of rdma-core, whose ibv_rc_pingpong needs them. Here they are ordinary memory.

#include <stdlib.h>
#include <unistd.h>

#include "ibverbs.h"

struct ibv_buf {
	struct ibv_pd *pd;
	void *memory;
	size_t size;
};

WEFT_PUBLIC void *ibv_alloc_buf(struct ibv_pd *pd, size_t size, struct ibv_buf **out)
{
	struct ibv_buf *buffer = malloc(sizeof *buffer);
	int error = buffer ? posix_memalign(&buffer->memory, sysconf(_SC_PAGESIZE), size) : ENOMEM;

	if (error) {
		free(buffer);
		return WEFT_AS_POINTER(error, NULL);
	}
	buffer->pd = pd;
	buffer->size = size;
	*out = buffer;
	return buffer->memory;
}

WEFT_PUBLIC void ibv_free_buf(struct ibv_buf *buffer)
{
	free(buffer->memory);
	free(buffer);
}

WEFT_PUBLIC struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *buffer, void *address, size_t length, int access)
{
	size_t offset = (uintptr_t)address - (uintptr_t)buffer->memory;

	if (pd != buffer->pd || offset > buffer->size || length > buffer->size - offset)
		return WEFT_AS_POINTER(EINVAL, NULL);
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}
