#include "kernels/device/shareable.h"

#include "core/alloc.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

sharing_t device_sharing(const attnd_device_t *device) {
#if ATTND_HAVE_CUDA
    if (device_is_gpu(device))
        return cuda_sharing(device->ordinal);
#endif
    (void)device;
    return (sharing_t){(size_t)sysconf(_SC_PAGESIZE), "cpu"};
}

/* The seals keep a client from shrinking the file, which would raise SIGBUS here. */
static attnd_status_t alloc_memfd(size_t bytes, void **memory, int *fd) {
    *fd = memfd_create("attnd-cache", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    *memory = MAP_FAILED;
    if (*fd >= 0 && ftruncate(*fd, (off_t)bytes) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (*memory != MAP_FAILED)
        return ATTND_OK;
    int error = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    return FAIL(error == EMFILE || error == ENFILE ? ATTND_OVERLOADED : ATTND_OUT_OF_MEMORY,
                "cannot create %zu bytes of shareable memory: %s", bytes, strerror(error));
}

attnd_status_t device_alloc_shareable(const attnd_device_t *device, size_t bytes, void **memory,
                                      int *fd) {
    if (!mem_may_allocate())
        return FAIL(ATTND_OUT_OF_MEMORY, "there is no memory for %zu more bytes", bytes);
#if ATTND_HAVE_CUDA
    if (device_is_gpu(device))
        return cuda_alloc_shareable(device->ordinal, bytes, memory, fd);
#endif
    (void)device;
    return alloc_memfd(bytes, memory, fd);
}

void device_free_shareable(const attnd_device_t *device, void *memory, size_t bytes, int fd) {
#if ATTND_HAVE_CUDA
    if (device_is_gpu(device))
        cuda_free_shareable(memory, bytes);
#endif
    if (!device_is_gpu(device))
        munmap(memory, bytes);
    close(fd);
}

#if !ATTND_HAVE_CUDA
attnd_status_t device_copy_rows(void *to, size_t to_stride, const void *from, size_t from_stride,
                                size_t row_bytes, size_t count, void *stream) {
    (void)to, (void)to_stride, (void)from, (void)from_stride, (void)row_bytes, (void)count,
        (void)stream;
    return FAIL(ATTND_DEVICE_ERROR, "this build has no CUDA kernels");
}
#endif
