/* The cpu family's rows in the tables of prefill and paged attention. */
#pragma once

#include "kernels/common/plan.h"

extern const kernel_t prefill_cpu, paged_attention_cpu;
