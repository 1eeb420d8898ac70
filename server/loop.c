#include "server/loop.h"

/* Reads and replies in one iteration; a lone request makes up to three. */
enum { BUSY_EVENTS = 8 };

static void on_alarm(uv_timer_t *alarm) {
    loop_note_activity(CONTAINER_OF(alarm, loop_t, alarm));
}

/* Other threads wake only a loop that is not polling, so it looks once more after saying so. Both
 * sides read and write the flag in one step, so whichever comes second sees what the other did
 * before. */
static void stop_polling(loop_t *loop) {
    atomic_exchange(&loop->polling, false);
    uv_idle_stop(&loop->poller);
    int64_t due_ns = loop->poll(loop);
    if (due_ns >= 0)
        uv_timer_start(&loop->alarm, on_alarm, (uint64_t)ceil_div(due_ns, 1000000), 0);
    else
        uv_timer_stop(&loop->alarm);
}

static void on_iteration(uv_idle_t *poller) {
    loop_t *loop = CONTAINER_OF(poller, loop_t, poller);

    loop->poll(loop);
    int64_t now = now_ns();
    if (loop->events > 0) {
        loop->earlier_events = loop->events;
        loop->events = 0;
        loop->poll_until_ns = now + loop->config->poll_us * 1000;
    } else if (now >= loop->poll_until_ns && !loop->runnable.first) {
        stop_polling(loop);
    }
}

void loop_note_activity(loop_t *loop) {
    loop->events++;
    if (atomic_load_explicit(&loop->polling, memory_order_relaxed) ||
        uv_is_closing((uv_handle_t *)&loop->poller))
        return;
    loop->polling = true;
    uv_idle_start(&loop->poller, on_iteration);
}

bool loop_is_busy(const loop_t *loop) {
    return max64(loop->events, loop->earlier_events) >= BUSY_EVENTS;
}

static void on_wake(uv_async_t *waker) {
    loop_note_activity(CONTAINER_OF(waker, loop_t, waker));
}

void loop_wake(void *context) {
    loop_t *loop = context;
    if (!atomic_fetch_or(&loop->polling, 0))
        uv_async_send(&loop->waker);
}

/* Whoever fills an empty inbox wakes the loop. */
void loop_post(loop_t *loop, message_t *message, void (*deliver)(message_t *message)) {
    message_t *latest = atomic_load_explicit(&loop->inbox, memory_order_relaxed);
    message->deliver = deliver;
    do
        message->next = latest;
    while (!atomic_compare_exchange_weak(&loop->inbox, &latest, message));
    if (!latest)
        loop_wake(loop);
}

void loop_deliver(loop_t *loop) {
    if (!loop->inbox)
        return;
    message_t *oldest = NULL;
    for (message_t *message = atomic_exchange(&loop->inbox, NULL), *earlier; message;
         message = earlier) {
        earlier = message->next;
        message->next = oldest;
        oldest = message;
    }
    for (message_t *later; oldest; oldest = later) {
        later = oldest->next;
        oldest->deliver(oldest);
    }
    loop_note_activity(loop);
}

static void on_work(uv_work_t *work) {
    request_work(work->data);
}

static void on_worked(uv_work_t *work, int cancelled) {
    (void)cancelled;
    loop_note_activity(CONTAINER_OF(work->loop, loop_t, uv));
    request_on_worked(work->data);
}

attnd_status_t loop_offload(loop_t *loop, request_t *r) {
    uv_work_t *work = arena_alloc(&r->arena, sizeof *work);
    if (!work)
        return ATTND_OUT_OF_MEMORY;
    work->data = r;
    uv_queue_work(&loop->uv, work, on_work, on_worked);
    return ATTND_OK;
}

attnd_status_t loop_init(loop_t *loop, const loop_config_t *config, int64_t (*poll)(loop_t *loop)) {
    loop->config = config;
    loop->owner = loop;
    loop->poll = poll;
    int error = uv_loop_init(&loop->uv);
    if (error)
        return FAIL(ATTND_IO_ERROR, "cannot start the event loop: %s", uv_strerror(error));
    uv_idle_init(&loop->uv, &loop->poller);
    uv_timer_init(&loop->uv, &loop->alarm);
    error = uv_async_init(&loop->uv, &loop->waker, on_wake);
    if (!error)
        return ATTND_OK;
    loop_close(loop);
    return FAIL(ATTND_IO_ERROR, "cannot start the event loop: %s", uv_strerror(error));
}

static void close_handle(uv_handle_t *handle, void *unused) {
    (void)unused;
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

void loop_close(loop_t *loop) {
    sender_destroy(loop->sender);
    uv_walk(&loop->uv, close_handle, NULL);
    uv_run(&loop->uv, UV_RUN_DEFAULT);
    uv_loop_close(&loop->uv);
}
