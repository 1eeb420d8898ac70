/* merge_states' public function: checks and the choice of kernel. */
#include "kernels/merge/merge.h"

#include "kernels/common/check.h"

static const int64_t MAX_ELEMENTS = (int64_t)1 << 40;

static attnd_status_t check_merge(const attnd_merge_states_t *m) {
    TRY(check_dtype("dtype", m->dtype, DT_HALF));
    TRY(check_range("num_parts", m->num_parts, 0, INT32_MAX));
    TRY(check_multiple("head_dim", m->head_dim, 8));
    TRY(check_range("num_rows", m->num_rows, 0,
                    MAX_ELEMENTS / m->head_dim / max64(m->num_parts, 1)));
    TRY(check_range("part_rows", m->part_rows, m->num_rows,
                    MAX_ELEMENTS / m->head_dim / max64(m->num_parts, 1)));
    bool no_input = m->num_rows == 0 || m->num_parts == 0;
    TRY(check_pointer("o_parts", m->o_parts, 16, no_input));
    TRY(check_pointer("lse_parts", m->lse_parts, sizeof *m->lse_parts, no_input));
    TRY(check_pointer("o", m->o, 16, m->num_rows == 0));
    return check_pointer("lse", m->lse, sizeof *m->lse, true);
}

attnd_status_t attnd_merge_states_sized(const attnd_device_t *device,
                                        const attnd_merge_states_t *arguments, size_t size,
                                        void *stream) {
    if (!device)
        return INVALID("device is NULL");
    attnd_merge_states_t checked;
    TRY(read_struct("merge", &checked, sizeof checked, arguments, size));
    checked.part_rows = checked.part_rows ? checked.part_rows : checked.num_rows;
    TRY(check_merge(&checked));
    if (checked.num_rows == 0)
        return ATTND_OK;
#if ATTND_HAVE_CUDA
    if (device_is_gpu(device))
        return merge_portable(&checked, stream);
#endif
    (void)stream;
    return merge_cpu(device, &checked);
}
