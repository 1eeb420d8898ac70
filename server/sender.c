#include "server/sender.h"

#include "core/alloc.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/uio.h>

enum { RING_SLOTS = 64, CACHE_LINE_BYTES = 64 };

/* collected <= sent <= posted, and each count has one writer. */
struct sender {
    pending_write_t *ring[RING_SLOTS];
    alignas(CACHE_LINE_BYTES) atomic_size_t posted;
    alignas(CACHE_LINE_BYTES) atomic_size_t sent;
    alignas(CACHE_LINE_BYTES) size_t collected;
    atomic_bool is_asleep, should_stop;
    sem_t alarm;
    pthread_t thread;
    int64_t poll_us;
    void (*wake)(void *);
    void *context;
};

/* Whoever clears is_asleep posts the alarm, so it rings once for each sleep. */
static void wake_thread(sender_t *sender) {
    if (sender->is_asleep && atomic_exchange(&sender->is_asleep, false))
        sem_post(&sender->alarm);
}

static void await_write(sender_t *sender, size_t sent) {
    for (int64_t until_ns = now_ns() + sender->poll_us * 1000; now_ns() < until_ns;)
        if (sender->posted != sent)
            return;
    sender->is_asleep = true;
    if (sender->posted != sent || sender->should_stop)
        wake_thread(sender);
    while (sem_wait(&sender->alarm) != 0)
        continue;
}

static void *send_writes(void *argument) {
    sender_t *sender = argument;
    pthread_setname_np(pthread_self(), "attnd-sender");
    for (size_t sent = 0; !sender->should_stop;) {
        await_write(sender, sent);
        for (; sent != sender->posted; sender->sent = ++sent) {
            pending_write_t *pending = sender->ring[sent % RING_SLOTS];
            ssize_t bytes =
                writev(pending->fd, (struct iovec *)pending->buffers, (int)pending->count);
            pending->result = bytes < 0 ? uv_translate_sys_error(errno) : bytes;
        }
        sender->wake(sender->context);
    }
    return NULL;
}

attnd_status_t sender_create(int64_t poll_us, void (*wake)(void *), void *context,
                             sender_t **result) {
    sender_t *sender = mem_aligned(sizeof *sender, alignof(sender_t));
    if (!sender)
        return ATTND_OUT_OF_MEMORY;
    *sender = (sender_t){.poll_us = poll_us, .wake = wake, .context = context};
    sem_init(&sender->alarm, false, 0);
    int error = pthread_create(&sender->thread, NULL, send_writes, sender);
    if (error) {
        mem_free(sender);
        return FAIL(ATTND_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
    }
    *result = sender;
    return ATTND_OK;
}

void sender_destroy(sender_t *sender) {
    if (!sender)
        return;
    sender->should_stop = true;
    wake_thread(sender);
    pthread_join(sender->thread, NULL);
    sem_destroy(&sender->alarm);
    mem_free(sender);
}

bool sender_post(sender_t *sender, pending_write_t *pending) {
    size_t posted = atomic_load_explicit(&sender->posted, memory_order_relaxed);
    if (posted - sender->collected == RING_SLOTS)
        return false;
    sender->ring[posted % RING_SLOTS] = pending;
    sender->posted = posted + 1;
    wake_thread(sender);
    return true;
}

pending_write_t *sender_collect(sender_t *sender) {
    if (sender->collected == sender->sent)
        return NULL;
    return sender->ring[sender->collected++ % RING_SLOTS];
}
