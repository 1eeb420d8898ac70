/* libattnd_kernels: attention and grouped GEMM on a GPU or the CPU. Start with runtime.h. */
#ifndef ATTND_ATTND_H
#define ATTND_ATTND_H

#include <attnd/attention.h>
#include <attnd/delta.h>
#include <attnd/fmha.h>
#include <attnd/gemm.h>
#include <attnd/index.h>
#include <attnd/movement.h>
#include <attnd/runtime.h>

#endif
