/* Status codes and data types. */
#ifndef ATTND_BASE_H
#define ATTND_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ATTND_API extern "C" __attribute__((visibility("default")))
#else
#define ATTND_API __attribute__((visibility("default")))
#endif

/* Every failure in attnd, with its name in HTTP replies. Codes are only ever appended. The kernel
 * library returns the first four. */
#define ATTND_STATUSES(X)                                                                          \
    X(OK, "ok")                                                                                    \
    X(INVALID_ARGUMENT, "invalid_argument")                                                        \
    X(OUT_OF_MEMORY, "out_of_memory")                                                              \
    X(DEVICE_ERROR, "device_error")                                                                \
    X(UNAUTHENTICATED, "unauthenticated")                                                          \
    X(FORBIDDEN, "forbidden")                                                                      \
    X(NOT_FOUND, "not_found")                                                                      \
    X(SEQUENCE_NOT_FOUND, "sequence_not_found")                                                    \
    X(METHOD_NOT_ALLOWED, "method_not_allowed")                                                    \
    X(REQUEST_TIMEOUT, "request_timeout")                                                          \
    X(TOO_LARGE, "too_large")                                                                      \
    X(CONTEXT_GAP, "context_gap")                                                                  \
    X(STALE_STEP, "stale_step")                                                                    \
    X(ALREADY_EXISTS, "already_exists")                                                            \
    X(CONFLICT, "conflict")                                                                        \
    X(OVERLOADED, "overloaded")                                                                    \
    X(DEADLINE_EXCEEDED, "deadline_exceeded")                                                      \
    X(OUT_OF_PAGES, "out_of_pages")                                                                \
    X(IO_ERROR, "io_error")                                                                        \
    X(FENCED, "fenced")                                                                            \
    X(LEASED, "leased")                                                                            \
    X(NOT_MAPPED, "not_mapped")

/* Every data type: its name in the inference protocol, and its bits. Ops compute on the first
 * seven; the rest occur in checkpoints and can be stored. Types are only ever appended. */
#define ATTND_DTYPES(X)                                                                            \
    X(FP16, 16)                                                                                    \
    X(BF16, 16)                                                                                    \
    X(FP32, 32)                                                                                    \
    X(FP8_E4M3, 8)                                                                                 \
    X(INT32, 32)                                                                                   \
    X(INT64, 64)                                                                                   \
    X(UINT8, 8)                                                                                    \
    X(UINT16, 16)                                                                                  \
    X(UINT32, 32)                                                                                  \
    X(UINT64, 64)                                                                                  \
    X(INT8, 8)                                                                                     \
    X(INT16, 16)                                                                                   \
    X(BOOL, 8)                                                                                     \
    X(FP64, 64)                                                                                    \
    X(COMPLEX64, 64)                                                                               \
    X(FP8_E5M2, 8)                                                                                 \
    X(FP8_E8M0, 8)                                                                                 \
    X(FP8_E4M3FNUZ, 8)                                                                             \
    X(FP8_E5M2FNUZ, 8)                                                                             \
    X(FP6_E2M3, 6)                                                                                 \
    X(FP6_E3M2, 6)                                                                                 \
    X(FP4, 4)

#define ATTND_ENUMERATOR(name, detail) ATTND_##name,
typedef enum attnd_status { ATTND_STATUSES(ATTND_ENUMERATOR) } attnd_status_t;
typedef enum attnd_dtype { ATTND_NO_DTYPE, ATTND_DTYPES(ATTND_ENUMERATOR) } attnd_dtype_t;
#undef ATTND_ENUMERATOR

/* "major.minor.patch" */
ATTND_API const char *attnd_version(void);

/* Why this thread's latest failing call failed. Valid until its next failure. */
ATTND_API const char *attnd_last_error(void);

ATTND_API const char *attnd_status_name(attnd_status_t status);
ATTND_API const char *attnd_dtype_name(attnd_dtype_t dtype);

#endif
