/* Records events from inside a kernel; layout.h describes the result.
 *
 *   template <bool PROFILE> __global__ void kernel(params_t params) {
 *       recorder<PROFILE> trace(params.profile);
 *       trace.begin(EVENT_GEMM_QK);
 *       ...
 *       trace.end(EVENT_GEMM_QK);
 *       trace.close();
 *   }
 *
 * The first thread of each warp group (128 threads) records; the others may make the same calls or
 * none. Blocks must be one-dimensional. recorder<false> compiles to nothing. */
#pragma once

#include "kernels/profile/layout.h"
#include "kernels/ptx/barrier.cuh"

/* attnd_launch_t's profile and profile_bytes, as a kernel parameter. */
struct profile_buffer {
    void *data;
    size_t bytes;
};

template <bool ENABLED>
struct recorder {
    __device__ explicit recorder(const profile_buffer &) {
    }
    __device__ void begin(profile_event_t) {
    }
    __device__ void end(profile_event_t) {
    }
    __device__ void close() {
    }
};

template <>
struct recorder<true> {
    __device__ explicit recorder(const profile_buffer &buffer) {
        uint32_t num_blocks = gridDim.x * gridDim.y * gridDim.z;
        uint32_t num_groups = (blockDim.x + GROUP_THREADS - 1) / GROUP_THREADS;
        size_t num_tracks = (size_t)num_blocks * num_groups;
        size_t offset = profile_records_offset(num_tracks);
        if (threadIdx.x % GROUP_THREADS == 0 && offset <= buffer.bytes) {
            size_t room = (buffer.bytes - offset) / sizeof(profile_record_t) / num_tracks;
            capacity = (uint32_t)min64(room, INT32_MAX);
            size_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
            size_t index = block * num_groups + threadIdx.x / GROUP_THREADS;
            auto *header = (profile_header_t *)buffer.data;
            *header = {num_blocks, num_groups, capacity, 0};
            track = (profile_track_t *)(header + 1) + index;
            records = (profile_record_t *)((char *)buffer.data + offset) + index * capacity;
            asm volatile("mov.u32 %0, %%smid;" : "=r"(track->sm));
            track->open_ns = timer_ns();
        }
        opened = clock64();
    }

    __device__ void begin(profile_event_t event) {
        put(event, false);
    }
    __device__ void end(profile_event_t event) {
        put(event, true);
    }

    /* Call once, after the warp group's last event. */
    __device__ void close() {
        if (!track)
            return;
        track->cycles = clock64() - opened;
        track->close_ns = timer_ns();
        track->num_records = count;
    }

  private:
    profile_track_t *track = nullptr;
    profile_record_t *records = nullptr;
    uint64_t opened;
    uint32_t count = 0, capacity = 0;

    __device__ static uint64_t timer_ns() {
        uint64_t ns;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
        return ns;
    }

    /* A predicated store: a branch between two wgmma would make the assembler serialise them. */
    __device__ void put(profile_event_t event, bool ends) {
        asm volatile(
            "{ .reg .pred p; setp.lt.u32 p, %0, %1; @p st.global.u64 [%2], %3; }" ::"r"(count),
            "r"(capacity), "l"(records + count),
            "l"(profile_record(clock64() - opened, event, ends)));
        count++;
    }
};
