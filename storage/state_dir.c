#include "storage/state_dir.h"

#include "core/alloc.h"
#include "core/log.h"
#include "storage/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define WHOLE "caches.state"
#define PARTIAL "caches.partial"

struct state_dir {
    const char *path;
    int fd;
    state_codec_t *codec;
    FILE *restored; /* open for as long as the caches are as it has them */
    pthread_t closer;
    bool has_closer;
};

static attnd_status_t cannot(const char *verb, const state_dir_t *dir, const char *file) {
    return FAIL(ATTND_IO_ERROR, "cannot %s %s%s%s: %s", verb, dir->path, file ? "/" : "",
                file ? file : "", strerror(errno));
}

static FILE *open_in(const state_dir_t *dir, const char *name, bool writes) {
    int fd =
        openat(dir->fd, name, O_CLOEXEC | (writes ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY), 0600);
    FILE *file = fd < 0 ? NULL : fdopen(fd, writes ? "w" : "r");
    if (fd >= 0 && !file)
        close(fd);
    return file;
}

static void report(const char *verb, const state_dir_t *dir, const store_t *store,
                   int64_t start_ns) {
    size_t num_sequences = 0;
    for (size_t i = 0; i < store->caches.count; i++)
        num_sequences += ((const cache_t *)store->caches.items[i])->kv.sequences.count;
    log_info("%s %s/" WHOLE ": %zu caches, %zu sequences, in %.2f s", verb, dir->path,
             store->caches.count, num_sequences, (double)(now_ns() - start_ns) / 1e9);
}

/* ---- Starting ---- */

static attnd_status_t lock_folder(state_dir_t *dir) {
    if (mkdir(dir->path, 0700) != 0 && errno != EEXIST)
        return cannot("create the state folder", dir, NULL);
    dir->fd = open(dir->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir->fd < 0 || faccessat(dir->fd, ".", W_OK | X_OK, 0) != 0)
        return cannot("write in the state folder", dir, NULL);
    /* Some network file systems have no locks, and go without. */
    if (flock(dir->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(ATTND_CONFLICT, "another attnd uses the state folder %s; give each its own",
                    dir->path);
    if (unlinkat(dir->fd, PARTIAL, 0) == 0)
        log_warning("removed %s/" PARTIAL ": the last save did not finish", dir->path);
    else if (errno != ENOENT)
        return cannot("remove", dir, PARTIAL);
    return ATTND_OK;
}

static attnd_status_t restore(state_dir_t *dir, store_t *store) {
    int64_t start_ns = now_ns();
    dir->restored = open_in(dir, WHOLE, false);
    if (!dir->restored && errno != ENOENT)
        return cannot("read", dir, WHOLE);
    if (!dir->restored) {
        log_info("no saved state in %s; starting with no caches", dir->path);
        return ATTND_OK;
    }
    attnd_status_t status = state_file_read(dir->codec, dir->restored);
    if (status != ATTND_OK)
        return FAIL(ATTND_IO_ERROR,
                    "cannot restore %s/" WHOLE ": %s. The file is left as it is; move it away "
                    "to start with no caches",
                    dir->path, attnd_last_error());
    store->page_tables.is_saved = true;
    report("restored", dir, store, start_ns);
    return ATTND_OK;
}

attnd_status_t state_dir_open(const char *path, store_t *store, state_dir_t **dir) {
    *dir = NULL;
    if (!path)
        return ATTND_OK;
    if (!(*dir = mem_zalloc(1, sizeof **dir)))
        return ATTND_OUT_OF_MEMORY;
    **dir = (state_dir_t){.path = path, .fd = -1};
    TRY(lock_folder(*dir));
    TRY(state_codec_create(store, &(*dir)->codec));
    return restore(*dir, store);
}

/* ---- Running ---- */

static void *close_file(void *file) {
    fclose(file);
    return NULL;
}

attnd_status_t state_dir_remove_restored(state_dir_t *dir) {
    if (!dir || !dir->restored)
        return ATTND_OK;
    if ((unlinkat(dir->fd, WHOLE, 0) != 0 && errno != ENOENT) || fsync(dir->fd) != 0) {
        int error = errno;
        log_error("cannot remove %s/" WHOLE ": %s", dir->path, strerror(error));
        return FAIL(ATTND_IO_ERROR,
                    "no cache can change until the saved state is removed, which "
                    "failed: %s",
                    strerror(error));
    }
    /* The last close frees the file's blocks, which can take seconds. */
    dir->has_closer = pthread_create(&dir->closer, NULL, close_file, dir->restored) == 0;
    if (!dir->has_closer)
        close_file(dir->restored);
    dir->restored = NULL;
    return ATTND_OK;
}

/* ---- Stopping ---- */

static void await_closer(state_dir_t *dir) {
    if (dir->has_closer)
        pthread_join(dir->closer, NULL);
    dir->has_closer = false;
}

static bool is_current(const state_dir_t *dir) {
    return dir->restored && faccessat(dir->fd, WHOLE, F_OK, 0) == 0;
}

static attnd_status_t write_partial(const state_dir_t *dir) {
    FILE *file = open_in(dir, PARTIAL, true);
    if (!file)
        return cannot("create", dir, PARTIAL);
    attnd_status_t status = state_file_write(dir->codec, file);
    if (status != ATTND_OK)
        set_last_error("cannot write %s/" PARTIAL ": %s", dir->path, attnd_last_error());
    else if (fflush(file) != 0 || fsync(fileno(file)) != 0)
        status = cannot("write", dir, PARTIAL);
    if (fclose(file) != 0 && status == ATTND_OK)
        status = cannot("write", dir, PARTIAL);
    return status;
}

attnd_status_t state_dir_save(state_dir_t *dir, store_t *store) {
    if (!dir)
        return ATTND_OK;
    if (is_current(dir)) {
        log_info("no cache has changed, so %s/" WHOLE " stays", dir->path);
        return ATTND_OK;
    }
    await_closer(dir); /* the old state's room may be needed */
    int64_t start_ns = now_ns();
    attnd_status_t status = write_partial(dir);
    if (status == ATTND_OK &&
        (renameat(dir->fd, PARTIAL, dir->fd, WHOLE) != 0 || fsync(dir->fd) != 0))
        status = cannot("write", dir, WHOLE);
    if (status == ATTND_OK)
        report("saved", dir, store, start_ns);
    else
        unlinkat(dir->fd, PARTIAL, 0);
    return status;
}

void state_dir_close(state_dir_t *dir) {
    if (!dir)
        return;
    await_closer(dir);
    if (dir->restored)
        fclose(dir->restored);
    if (dir->fd >= 0)
        close(dir->fd);
    state_codec_destroy(dir->codec);
    mem_free(dir);
}
