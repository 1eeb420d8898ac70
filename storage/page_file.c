#include "storage/page_file.h"

#include "core/alloc.h"
#include "core/crc32c.h"
#include "core/log.h"

#include <assert.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>

#define MAGIC "attnd-px"
enum { VERSION = 1 };

typedef struct {
    char magic[8];
    int64_t version, slot_bytes;
    page_key_t identity;
} header_t;

typedef struct {
    page_key_t key;
    int64_t parent, number; /* 0 in a slot that was never written */
    uint32_t page_sum, record_sum;
} record_t;

static_assert(sizeof(header_t) == PAGE_INDEX_HEADER_BYTES && sizeof(record_t) == PAGE_RECORD_BYTES,
              "the format has no padding");

/* ---- Files. With no callback, libuv does the work on the calling thread. ---- */

static attnd_status_t check(int result, uv_fs_t *request) {
    uv_fs_req_cleanup(request);
    return result < 0 ? FAIL(ATTND_IO_ERROR, "%s", uv_strerror(result)) : ATTND_OK;
}

/* Sets `*done` to the bytes moved, which are fewer only where a read meets the file's end. */
static attnd_status_t move_some(int fd, bool writes, void *data, size_t bytes, int64_t offset,
                                size_t *done) {
    uv_fs_t request;
    for (int moved = 1; *done < bytes && moved > 0; *done += (size_t)moved) {
        uv_buf_t buffer =
            uv_buf_init((char *)data + *done, (unsigned)min64((int64_t)(bytes - *done), GIB));
        moved = (writes ? uv_fs_write : uv_fs_read)(NULL, &request, fd, &buffer, 1,
                                                    offset + (int64_t)*done, NULL);
        TRY(check(moved, &request));
    }
    return ATTND_OK;
}

static attnd_status_t move(int fd, bool writes, const void *data, size_t bytes, int64_t offset) {
    size_t done = 0;
    TRY(move_some(fd, writes, (void *)data, bytes, offset, &done));
    return done == bytes ? ATTND_OK : FAIL(ATTND_IO_ERROR, "the file ends early");
}

static attnd_status_t shorten(int fd, int64_t bytes) {
    uv_fs_t request;
    TRY(check(uv_fs_fstat(NULL, &request, fd, NULL), &request));
    if (request.statbuf.st_size <= (uint64_t)bytes)
        return ATTND_OK;
    return check(uv_fs_ftruncate(NULL, &request, fd, bytes, NULL), &request);
}

static attnd_status_t open_file(const char *folder, const char *name, const char *suffix, int *fd) {
    char path[PATH_MAX];
    uv_fs_t request;
    snprintf(path, sizeof path, "%s/%s.%s", folder, name, suffix);
    *fd = uv_fs_open(NULL, &request, path, UV_FS_O_RDWR | UV_FS_O_CREAT, 0600, NULL);
    return check(*fd, &request);
}

void page_file_close(page_file_t *file) {
    uv_fs_t request;
    if (file->index_fd >= 0)
        check(uv_fs_close(NULL, &request, file->index_fd, NULL), &request);
    if (file->pages_fd >= 0)
        check(uv_fs_close(NULL, &request, file->pages_fd, NULL), &request);
    file->index_fd = file->pages_fd = -1;
}

attnd_status_t page_file_remove(const char *folder, const char *name) {
    static const char *const suffixes[] = {"index", "pages"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        char path[PATH_MAX];
        uv_fs_t request;
        snprintf(path, sizeof path, "%s/%s.%s", folder, name, suffixes[i]);
        int result = uv_fs_unlink(NULL, &request, path, NULL);
        TRY(check(result == UV_ENOENT ? 0 : result, &request));
    }
    return ATTND_OK;
}

/* ---- Slots ---- */

static int64_t record_offset(int32_t slot) {
    return (int64_t)(sizeof(header_t) + (size_t)slot * sizeof(record_t));
}

static uint32_t sum_page(const page_file_t *file, const page_key_t *key, const void *data) {
    uint32_t sum = crc32c(crc32c(0, &file->identity, sizeof file->identity), key, sizeof *key);
    return crc32c(sum, data, file->slot_bytes);
}

static uint32_t sum_record(const record_t *record) {
    return crc32c(0, record, offsetof(record_t, record_sum));
}

attnd_status_t page_file_write(page_file_t *file, int32_t slot, const page_entry_t *entry,
                               const void *data) {
    record_t record = {entry->key, entry->parent, ++file->num_written,
                       .page_sum = sum_page(file, &entry->key, data)};
    record.record_sum = sum_record(&record);
    TRY(move(file->pages_fd, true, data, file->slot_bytes, slot * (int64_t)file->slot_bytes));
    return move(file->index_fd, true, &record, sizeof record, record_offset(slot));
}

attnd_status_t page_file_read(const page_file_t *file, int32_t slot, const page_key_t *key,
                              void *data) {
    record_t record;
    TRY(move(file->index_fd, false, &record, sizeof record, record_offset(slot)));
    TRY(move(file->pages_fd, false, data, file->slot_bytes, slot * (int64_t)file->slot_bytes));
    if (record.page_sum != sum_page(file, key, data))
        return FAIL(ATTND_IO_ERROR, "the checksum of slot %d is wrong", slot);
    return ATTND_OK;
}

/* ---- Opening ---- */

static int by_age(const void *a, const void *b) {
    int64_t first = (*(const record_t *const *)a)->number,
            second = (*(const record_t *const *)b)->number;
    return (first > second) - (first < second);
}

static void publish_records(page_file_t *file, const record_t *records, const record_t **order,
                            size_t count, page_pool_t *pool) {
    size_t num_valid = 0;
    for (size_t i = 0; i < count; i++)
        if (records[i].number > 0 && records[i].number < INT64_MAX / 2 &&
            records[i].record_sum == sum_record(&records[i]))
            order[num_valid++] = &records[i];
    qsort((void *)order, num_valid, sizeof *order, by_age);
    for (size_t i = 0; i < num_valid; i++) {
        page_restore_published(pool, (int32_t)(order[i] - records),
                               &(page_entry_t){order[i]->key, .parent = order[i]->parent});
        file->num_written = order[i]->number;
    }
    page_pool_restored(pool);
}

static attnd_status_t load_records(page_file_t *file, page_pool_t *pool) {
    size_t count = (size_t)pool->num_pages, done = 0;
    record_t *records = mem_zalloc(count, sizeof(record_t) + sizeof(record_t *));
    if (!records)
        return ATTND_OUT_OF_MEMORY;
    attnd_status_t status =
        move_some(file->index_fd, false, records, count * sizeof *records, record_offset(0), &done);
    if (status == ATTND_OK)
        publish_records(file, records, (const record_t **)(records + count), done / sizeof *records,
                        pool);
    mem_free(records);
    return status;
}

attnd_status_t page_file_open(page_file_t *file, const char *folder, const char *name,
                              page_pool_t *pool) {
    TRY(open_file(folder, name, "index", &file->index_fd));
    TRY(open_file(folder, name, "pages", &file->pages_fd));
    header_t own = {.version = VERSION,
                    .slot_bytes = (int64_t)file->slot_bytes,
                    .identity = file->identity},
             found = {0};
    memcpy(own.magic, MAGIC, sizeof own.magic);
    size_t done = 0;
    TRY(move_some(file->index_fd, false, &found, sizeof found, 0, &done));
    if (memcmp(found.magic, MAGIC, sizeof found.magic) == 0 && found.version > VERSION)
        return FAIL(ATTND_IO_ERROR,
                    "they have format version %" PRId64 ", and this attnd reads version %d",
                    found.version, VERSION);
    bool is_same = memcmp(&found, &own, sizeof own) == 0;
    if (done > 0 && !is_same)
        log_warning("%s/%s.index is damaged, or was written with another layout, scales or "
                    "metadata; starting with no pages",
                    folder, name);
    int32_t kept = is_same ? pool->num_pages : 0;
    TRY(shorten(file->index_fd, record_offset(kept)));
    TRY(shorten(file->pages_fd, kept * (int64_t)file->slot_bytes));
    return is_same ? load_records(file, pool) : move(file->index_fd, true, &own, sizeof own, 0);
}
