/* The shared library is the op libraries linked whole, and the symbols that 0.1.0 exported before
 * functions took sizes. Each passes on its struct up to the end of the last field that it had then.
 * Assembler labels give them their names, which in C belong to the headers' inline functions. */
#include <attnd/attnd.h>

#define UP_TO(type, last) (offsetof(type, last) + sizeof(__typeof__(((type *)0)->last)))
#define RELEASED(name) ATTND_API __typeof__(name) released_##name __asm__(#name);

#define PLANNED(op, problem_t, last_of_problem, last_tensor)                                       \
    RELEASED(op##_plan)                                                                            \
    attnd_status_t released_##op##_plan(attnd_plan_t *plan, const problem_t *problem) {            \
        return op##_plan_sized(plan, problem, UP_TO(problem_t, last_of_problem));                  \
    }                                                                                              \
    RELEASED(op##_run)                                                                             \
    attnd_status_t released_##op##_run(const attnd_plan_t *plan, const op##_tensors_t *tensors,    \
                                       const attnd_launch_t *launch) {                             \
        return op##_run_sized(plan, tensors, UP_TO(op##_tensors_t, last_tensor), launch,           \
                              UP_TO(attnd_launch_t, profile_bytes));                               \
    }

#define DIRECT(op, last)                                                                           \
    RELEASED(op)                                                                                   \
    attnd_status_t released_##op(const attnd_device_t *device, const op##_t *arguments,            \
                                 void *stream) {                                                   \
        return op##_sized(device, arguments, UP_TO(op##_t, last), stream);                         \
    }

PLANNED(attnd_mla, attnd_mla_problem_t, batch, lse)
PLANNED(attnd_prefill, attnd_prefill_problem_t, kv_indptr, lse)
PLANNED(attnd_paged_attention, attnd_paged_attention_problem_t, batch, lse)
PLANNED(attnd_fmha_fwd, attnd_fmha_problem_t, cu_seqlens, probs)
PLANNED(attnd_fmha_bwd, attnd_fmha_problem_t, cu_seqlens, d_qkv)
PLANNED(attnd_grouped_gemm, attnd_grouped_gemm_problem_t, expected_indptr, y)
PLANNED(attnd_moe, attnd_moe_problem_t, intermediate_size, y)
DIRECT(attnd_merge_states, lse)
DIRECT(attnd_kv_append, v_pool)
DIRECT(attnd_qkv_split, v)

RELEASED(attnd_plan_configure)
void released_attnd_plan_configure(attnd_plan_t *plan, const attnd_plan_options_t *options) {
    attnd_plan_configure_sized(plan, options, UP_TO(attnd_plan_options_t, slice_us));
}
