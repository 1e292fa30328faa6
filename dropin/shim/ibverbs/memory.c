// Protection domains, regions, windows and address handles.

#include "ibverbs.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = NULL;

	return WEFT_AS_POINTER(WEFT_CALL(weft_ibv_alloc_pd, context, &pd), pd);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_dealloc_pd, pd));
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
	struct ibv_mr *mr = NULL;

	return WEFT_AS_POINTER(WEFT_CALL(weft_ibv_reg_mr, pd, (uintptr_t)address, length, iova, access, &mr), mr);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length, int access)
{
	pd = flags & IBV_REREG_MR_CHANGE_PD ? pd : NULL;
	// That result says that the old region is still good.
	return weft_as_errno(WEFT_CALL(weft_ibv_rereg_mr, mr, flags, pd, (uintptr_t)address, length, access)) ? IBV_REREG_MR_ERR_INPUT : 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_dereg_mr, mr));
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = NULL;

	return WEFT_AS_POINTER(WEFT_CALL(weft_ibv_alloc_mw, pd, type, &mw), mw);
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_bind_mw, qp, mw, bind));
}

static int dealloc_mw(struct ibv_mw *mw)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_dealloc_mw, mw));
}

void add_memory_operations(struct verbs_context *context)
{
	context->context.ops.alloc_mw = alloc_mw;
	context->context.ops.bind_mw = bind_mw;
	context->context.ops.dealloc_mw = dealloc_mw;
}

// No page is pinned, so a fork takes none from the parent.

int ibv_fork_init(void)
{
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}

WEFT_PUBLIC int ibv_dontfork_range(void *base, size_t size) __attribute__((alias("ibv_dofork_range")));

WEFT_PUBLIC int ibv_dofork_range(void *base, size_t size)
{
	(void)base, (void)size;
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ibv_ah *ah = NULL;

	return WEFT_AS_POINTER(WEFT_CALL(weft_ibv_create_ah, pd, attr, &ah), ah);
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
	return weft_as_minus_one(WEFT_CALL(weft_ibv_init_ah_from_wc, context, port, wc, grh, attr));
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port)
{
	struct ibv_ah_attr attr;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	return weft_as_errno(WEFT_CALL(weft_ibv_destroy_ah, ah));
}
