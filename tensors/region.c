#include "tensors/region.h"

#include "core/alloc.h"
#include "core/host.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void destroy(void *object) {
    region_t *region = object;
    const attnd_device_t *device = memory_device(region->resource.memory);
    if (region->kind == REGION_CUDA && region->data)
        device_unimport(device, region->data);
    if (region->mapping) {
        device_unpin(device, region->mapping);
        munmap(region->mapping, region->mapping_bytes);
    }
    if (region->fd >= 0)
        close(region->fd);
    mem_free(region);
}

static attnd_status_t create(memory_t *memory, const char *name, region_kind_t kind, size_t bytes,
                             region_t **region) {
    TRY(check_name("region", name));
    if (bytes == 0)
        return INVALID("byte_size is 0; use 1 or more");
    memory_sweep(memory); /* an unregistered region may still hold the same memory */
    *region = mem_alloc(sizeof **region);
    if (!*region)
        return ATTND_OUT_OF_MEMORY;
    **region = (region_t){.kind = kind, .bytes = bytes, .fd = -1};
    resource_init(&(*region)->resource, memory, name, destroy);
    return ATTND_OK;
}

static attnd_status_t keep_if_opened(attnd_status_t status, region_t *region, region_t **result) {
    if (status == ATTND_OK)
        *result = region;
    else
        destroy(region);
    return status;
}

static attnd_status_t open_file(region_t *region, const char *key) {
    const char *file = key + strspn(key, "/");
    if (!*file || strchr(file, '/') || strlen(file) > NAME_MAX ||
        strlen(key) >= sizeof region->key || strcmp(file, ".") == 0 || strcmp(file, "..") == 0)
        return INVALID("key is \"%.255s\"; use one file name, such as \"/input\"", key);
    snprintf(region->key, sizeof region->key, "%s", key);

    char path[NAME_MAX + 16];
    snprintf(path, sizeof path, "/dev/shm/%s", file);
    region->fd = open(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (region->fd < 0 && (errno == EMFILE || errno == ENFILE))
        return FAIL(ATTND_OVERLOADED, "key \"%s\" cannot be opened: %s", key, strerror(errno));
    struct stat file_status;
    if (region->fd < 0 || fstat(region->fd, &file_status) != 0)
        return INVALID("key \"%s\" cannot be opened as shared memory: %s", key,
                       errno == ELOOP ? "it is a symbolic link" : strerror(errno));
    if (!S_ISREG(file_status.st_mode))
        return INVALID("key \"%s\" is not a regular file", key);
    if (file_status.st_uid != geteuid() && !group_member(file_status.st_gid) &&
        file_status.st_gid != getegid())
        return FAIL(ATTND_FORBIDDEN,
                    "key \"%s\" belongs to neither the daemon's user nor its group", key);
    size_t size = (size_t)file_status.st_size;
    if (region->offset > size || region->bytes > size - region->offset)
        return INVALID("offset %zu and byte_size %zu reach past the %zu bytes of key \"%s\"",
                       region->offset, region->bytes, size, key);
    return ATTND_OK;
}

/* A region that cannot be pinned still works, through its file descriptor. Pinning makes the whole
 * of a sparse file real, so one region may take a quarter of the available memory at most. */
static void try_to_pin(region_t *region, const attnd_device_t *device) {
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), lead = region->offset % page_bytes;
    size_t bytes = lead + region->bytes;
    if (bytes > host_available_bytes() / 4)
        return;
    char *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, region->fd,
                         (off_t)(region->offset - lead));
    if (mapping == MAP_FAILED)
        return;
    if (device_pin(device, mapping, bytes) != ATTND_OK) {
        munmap(mapping, bytes);
        return;
    }
    region->mapping = mapping;
    region->mapping_bytes = bytes;
    region->data = mapping + lead;
}

attnd_status_t region_open_system(memory_t *memory, const char *name, const char *key,
                                  size_t offset, size_t bytes, region_t **result) {
    region_t *region;
    TRY(create(memory, name, REGION_SYSTEM, bytes, &region));
    region->offset = offset;
    attnd_status_t status = open_file(region, key);
    if (status == ATTND_OK && device_is_gpu(memory_device(memory)))
        try_to_pin(region, memory_device(memory));
    return keep_if_opened(status, region, result);
}

static attnd_status_t open_handle(region_t *region, const void *handle, int64_t device_id) {
    const attnd_device_t *device = memory_device(region->resource.memory);
    if (device_is_gpu(device) && device_id != device->ordinal)
        return INVALID("device_id is %" PRId64 "; this daemon serves GPU %d", device_id,
                       device->ordinal);
    void *data;
    size_t size;
    TRY(device_import(device, handle, &data, &size));
    region->data = data;
    region->device_id = device->ordinal;
    if (region->bytes > size)
        return INVALID("byte_size is %zu, and the allocation behind raw_handle has %zu bytes",
                       region->bytes, size);
    return ATTND_OK;
}

attnd_status_t region_open_cuda(memory_t *memory, const char *name, const void *handle,
                                int64_t device_id, size_t bytes, region_t **result) {
    region_t *region;
    TRY(create(memory, name, REGION_CUDA, bytes, &region));
    return keep_if_opened(open_handle(region, handle, device_id), region, result);
}

static attnd_status_t shrunk(const region_t *region) {
    return INVALID(
        "the file behind region %s has shrunk since it was registered; register it again",
        region->named.name);
}

attnd_status_t region_check(const region_t *region, size_t offset, size_t bytes) {
    if (offset > region->bytes || bytes > region->bytes - offset)
        return INVALID("%zu bytes from shared_memory_offset %zu reach past the %zu of region %s",
                       bytes, offset, region->bytes, region->named.name);
    struct stat file_status;
    if (region->kind == REGION_SYSTEM &&
        (fstat(region->fd, &file_status) != 0 ||
         (size_t)file_status.st_size < region->offset + offset + bytes))
        return shrunk(region);
    return ATTND_OK;
}

static attnd_status_t move_through_file(const region_t *region, size_t offset, char *host,
                                        size_t bytes, bool writes) {
    for (size_t done = 0; done < bytes;) {
        off_t at = (off_t)(region->offset + offset + done);
        ssize_t moved = writes ? pwrite(region->fd, host + done, bytes - done, at)
                               : pread(region->fd, host + done, bytes - done, at);
        if (moved == 0)
            return shrunk(region);
        if (moved < 0 && errno != EINTR)
            return INVALID("region %s cannot be %s: %s", region->named.name,
                           writes ? "written" : "read", strerror(errno));
        done += moved > 0 ? (size_t)moved : 0;
    }
    return ATTND_OK;
}

attnd_status_t region_read(const region_t *region, transfer_t *transfer, size_t offset, void *to,
                           size_t bytes) {
    TRY(region_check(region, offset, bytes));
    return region->kind == REGION_CUDA
               ? transfer_download(transfer, to, region->data + offset, bytes)
               : move_through_file(region, offset, to, bytes, false);
}

attnd_status_t region_write(const region_t *region, size_t offset, const void *from, size_t bytes) {
    TRY(region_check(region, offset, bytes));
    return move_through_file(region, offset, (char *)from, bytes, true);
}
