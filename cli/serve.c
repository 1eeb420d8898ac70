#include "cli/commands.h"

#include "api/request/access.h"
#include "core/alloc.h"
#include "core/log.h"
#include "kernels/device/device.h"
#include "server/connection.h"
#include "server/listener.h"
#include "server/network.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum {

    STOPPING_TICK_MS = 2,
    /* How long to stay up after a device fault, so that clients and health probes learn of it. */
    FAULT_NOTICE_MS = 1000,
    GPU_LAUNCH_TIMEOUT_MS =
        60000, /* there is no default on a CPU, which is slow but does not hang */
    /* File descriptors kept for the device, regions and files. */
    RESERVED_FILES = 128,
};

typedef struct {
    const settings_t *settings;
    loop_config_t loop_config;
    loop_t loop;
    bool has_loop;
    char api_key[MAX_KEY_BYTES + 1];
    address_t addresses[MAX_REPEATS];
    socket_access_t socket_access;
    attnd_device_t *device;

    uv_timer_t tick;
    uv_signal_t terminate, interrupt, hangup;
    enum { RUNNING, DRAINING, CLOSING, FAULTED } phase;
    uint64_t deadline_ms; /* of DRAINING or FAULTED */
} server_t;

/* ---- Stopping ---- */

static void on_tick(uv_timer_t *tick);

static void enter_phase(server_t *server, int phase, int64_t longest_ms) {
    server->phase = phase;
    server->deadline_ms = uv_now(&server->loop.uv) + (uint64_t)longest_ms;
    server->loop.draining = true;
    uv_timer_start(&server->tick, on_tick, 0, STOPPING_TICK_MS);
}

/* Nothing has changed yet, so there is nothing to finish or save. Without a handler, a container's
 * first process would ignore the signal and go on loading. */
static void on_signal_while_starting(int number) {
    (void)number;
    _exit(EXIT_SUCCESS);
}

static void on_signal(uv_signal_t *handle, int number) {
    server_t *server = handle->data;
    const char *name = number == SIGINT ? "SIGINT" : number == SIGHUP ? "SIGHUP" : "SIGTERM";
    if (server->phase == RUNNING) {
        log_info("%s: finishing the requests that have arrived", name);
        api_drain(server->loop.api);
        enter_phase(server, DRAINING, server->settings->drain_timeout_ms);
        loop_note_activity(&server->loop);
    } else if (server->phase == DRAINING && number != SIGHUP) { /* a closing terminal sends two */
        log_info("%s again: no longer waiting for requests", name);
        server->deadline_ms = 0;
    }
}

static void on_tick(uv_timer_t *tick) {
    server_t *server = tick->data;
    loop_t *loop = &server->loop;
    connections_expire(loop);
    listeners_retry(loop);
    if (server->phase != FAULTED && api_fault(loop->api))
        enter_phase(server, FAULTED, FAULT_NOTICE_MS);

    bool is_late = uv_now(&loop->uv) >= server->deadline_ms;
    if (server->phase == DRAINING && (is_late || api_is_drained(loop->api))) {
        if (!api_is_drained(loop->api))
            log_warning("closing the connections of unfinished requests");
        server->phase = CLOSING;
        listeners_close(loop);
        network_close_connections(loop);
    }
    bool is_closed =
        server->phase == CLOSING && loop->api->connections == 0 && api_is_idle(loop->api);
    if (is_closed || (server->phase == FAULTED && is_late))
        uv_stop(&loop->uv);
}

/* ---- Starting ---- */

static attnd_status_t check_settings(server_t *server, const settings_t *settings) {
    const char *client_key = getenv("ATTND_API_KEY");
    if (client_key && *client_key)
        log_warning("ATTND_API_KEY is for clients, and the daemon ignores it; %s",
                    settings->api_key_file ? "its key is that of --api-key-file"
                                           : "it has no key unless given --api-key-file");
    if (settings->api_key_file && settings->no_auth)
        return INVALID("--api-key-file and --no-auth contradict each other; give one");
    if (settings->api_key_file)
        TRY(access_read_key(settings->api_key_file, server->api_key));
    TRY(socket_access_parse(settings->socket_mode, settings->socket_group, &server->socket_access));
    for (size_t i = 0; i < settings->listen.count; i++) {
        address_t *address = &server->addresses[i];
        TRY(address_parse(settings->listen.items[i], address));
        if (!address_is_unix(address) && !address_is_loopback(address) && !settings->api_key_file &&
            !settings->no_auth)
            return INVALID("--listen %s can be reached from other machines; add --api-key-file "
                           "PATH, or --no-auth if the network is trusted",
                           settings->listen.items[i]);
    }
    return ATTND_OK;
}

/* Raises the limit on open files, and leaves some of them to the rest of the daemon. */
static int64_t affordable_connections(int64_t wanted) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0)
        return wanted;
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) == 0)
        files.rlim_cur = files.rlim_max;
    int64_t limit = (int64_t)(files.rlim_cur < INT32_MAX ? files.rlim_cur : INT32_MAX);
    int64_t affordable = max64(1, limit - min64(RESERVED_FILES, limit / 2) - SPARE_CONNECTIONS);
    if (affordable < wanted)
        log_warning("the limit of %" PRId64 " open files allows %" PRId64
                    " connections, fewer than "
                    "--max-connections",
                    limit, affordable);
    return min64(affordable, wanted);
}

static attnd_status_t open_device(server_t *server, const settings_t *settings) {
    TRY(settings_open_device(settings, &server->device));
    const attnd_device_t *device = server->device;
    log_info("attnd %s on %s, with the %s kernels", attnd_version(), device->name,
             attnd_device_family(device));
    if (device->why_cpu[0])
        log_warning("--device auto took the CPU: %s", device->why_cpu);
    if (device->compute_capability == 90 && !ATTND_HAVE_SM90)
        log_warning("this build lacks the faster sm90 kernels, which need CUDA 12.9 or later");
    return ATTND_OK;
}

static attnd_status_t create_api(server_t *server, const settings_t *settings) {
    api_config_t config = {
        .sched = {.device = server->device,
                  .num_workers = settings->workers,
                  .memory_limit_bytes = settings->memory_limit,
                  .sequence_memory_bytes = settings->sequence_memory,
                  .max_queue = (size_t)settings->max_queue,
                  .poll_us = settings->poll_us,
                  .launch_timeout_ms = settings->launch_timeout_ms,
                  .wake = loop_wake,
                  .context = &server->loop},
        .max_body_bytes = settings->max_body,
        .max_inflight_bytes = settings->max_inflight,
        .access = {.key = settings->api_key_file ? server->api_key : NULL,
                   .allowed_hosts = settings->allow_host.items,
                   .num_allowed_hosts = settings->allow_host.count},
        .allow_shm = settings->allow_shm,
        .weights = settings->weights.items,
        .num_weights = settings->weights.count,
        .stack_experts = settings->stack_experts,
        .state_dir = settings->state_dir,
        .spill_dir = settings->spill_dir,
        .host_limit_bytes = settings->host_limit,
    };
    if (!config.sched.launch_timeout_ms && device_is_gpu(server->device))
        config.sched.launch_timeout_ms = GPU_LAUNCH_TIMEOUT_MS;
    return api_create(&config, &server->loop.api);
}

static void watch_signal(server_t *server, uv_signal_t *handle, int number) {
    uv_signal_init(&server->loop.uv, handle);
    handle->data = server;
    uv_signal_start(handle, on_signal, number);
}

/* The addresses are claimed first, so that a clash shows before the weights have loaded. */
static attnd_status_t start(server_t *server, const settings_t *settings) {
    loop_t *loop = &server->loop;
    server->settings = settings;
    TRY(check_settings(server, settings));
    loop->max_connections = affordable_connections(settings->max_connections);
    server->loop_config = (loop_config_t){
        .poll_us = settings->poll_us,
        .header_timeout_ms = settings->header_timeout_ms,
        .transfer_timeout_ms = settings->transfer_timeout_ms,
        .idle_timeout_ms = settings->idle_timeout_ms,
    };
    TRY(loop_init(loop, &server->loop_config, connections_poll));
    server->has_loop = true;
    for (size_t i = 0; i < settings->listen.count; i++)
        TRY(listener_open(loop, &server->addresses[i], server->socket_access));
    TRY(open_device(server, settings));
    TRY(create_api(server, settings));
    TRY(settings->loops > 1 ? network_start(loop, settings->loops)
                            : sender_create(settings->poll_us, loop_wake, loop, &loop->sender));

    watch_signal(server, &server->terminate, SIGTERM);
    watch_signal(server, &server->interrupt, SIGINT);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) /* nohup has ignored it */
        watch_signal(server, &server->hangup, SIGHUP);
    uv_timer_init(&loop->uv, &server->tick);
    server->tick.data = server;
    uv_timer_start(&server->tick, on_tick, TICK_MS, TICK_MS);
    loop_note_activity(loop);
    return ATTND_OK;
}

static attnd_status_t run(server_t *server) {
    uv_run(&server->loop.uv, UV_RUN_DEFAULT);
    if (server->phase == FAULTED) {
        log_error("stopped, and saved nothing, because the device has failed");
        listeners_close(&server->loop);
        _exit(EXIT_FAILURE);
    }
    TRY(api_save(server->loop.api));
    log_info("stopped");
    return ATTND_OK;
}

static void destroy(server_t *server) {
    if (server->has_loop) {
        network_stop(&server->loop);
        api_destroy(server->loop.api); /* early, since its workers may wake the loop */
        server->loop.api = NULL;
        listeners_close(&server->loop);
        loop_close(&server->loop);
    }
    attnd_device_close(server->device);
    mem_free(server);
}

attnd_status_t serve(const settings_t *settings) {
    int64_t began_ns = now_ns();
    log_configure(settings->log_level, settings->log_format);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGTERM, on_signal_while_starting);
    signal(SIGINT, on_signal_while_starting);

    server_t *server = mem_zalloc(1, sizeof *server);
    attnd_status_t status = server ? start(server, settings) : ATTND_OUT_OF_MEMORY;
    if (status == ATTND_OK) {
        listeners_announce(&server->loop);
        log_info("ready in %" PRId64 " ms", (now_ns() - began_ns) / 1000000);
        status = run(server);
    }
    if (status != ATTND_OK)
        log_error("%s", attnd_last_error());
    if (server)
        destroy(server);
    return status;
}
