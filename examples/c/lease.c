/* A frontend on the daemon's own device: it maps a cache, and decodes under leases.
 *
 *   attnd serve --listen unix:/tmp/attnd.sock --allow-shm &
 *   lease /tmp/attnd.sock
 *
 * Token t's values all equal t + 1, and the queries are zero, so a sequence of n tokens attends to
 * (n + 1) / 2. Each run goes on from where the last one stopped. */
#include <attnd/attnd.h>

#include <cjson/cJSON.h>
#ifdef WITH_CUDA
#include <cuda.h>
#endif

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define CACHE "/v2/caches/c-example"

enum { HEADS = 4, DIM = 64, PAGE_SIZE = 16, NUM_PAGES = 16, SEQ_ID = 7, STEPS = 20 };

static int connection;
static attnd_device_t *device;

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "lease: %s\n", what);
        exit(1); /* closing the connection aborts an open lease */
    }
}

static void must(attnd_status_t status) {
    require(status == ATTND_OK, attnd_last_error());
}

/* ---- HTTP. A lease belongs to its connection, so there is only one. ---- */

/* The reply's JSON, or NULL for a 404. A descriptor that comes with it is left in `*fd`. */
static cJSON *ask(const char *method, const char *path, const char *body, int *fd) {
    dprintf(connection, "%s %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %zu\r\n\r\n%s",
            method, path, strlen(body), body);
    static char reply[1 << 16];
    for (size_t filled = 0;;) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
        struct msghdr message = {
            .msg_iov = &(struct iovec){reply + filled, sizeof reply - 1 - filled},
            .msg_iovlen = 1,
            .msg_control = control,
            .msg_controllen = sizeof control,
        };
        ssize_t count = recvmsg(connection, &message, 0);
        require(count > 0, "the daemon has gone");
        if (fd && CMSG_FIRSTHDR(&message))
            memcpy(fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof *fd);
        filled += (size_t)count;
        reply[filled] = '\0';
        const char *json = strstr(reply, "\r\n\r\n"), *length = strstr(reply, "Content-Length:");
        if (!json || !length || strlen(json + 4) < strtoul(strchr(length, ':') + 1, NULL, 10))
            continue;
        long status = strtol(reply + strlen("HTTP/1.1"), NULL, 10);
        require(status == 200 || status == 404, json + 4);
        return status == 200 ? cJSON_Parse(json + 4) : NULL;
    }
}

static int64_t number(const cJSON *object, const char *key) {
    return (int64_t)cJSON_GetNumberValue(cJSON_GetObjectItem(object, key));
}

static int64_t entry(const cJSON *list, int index) {
    return (int64_t)cJSON_GetNumberValue(cJSON_GetArrayItem(list, index));
}

/* ---- The mapping ---- */

static char *map_gpu_memory(int fd, size_t bytes) {
#ifdef WITH_CUDA
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    require(!cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd,
                                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) &&
                !cuMemAddressReserve(&address, bytes, 0, 0, 0) &&
                !cuMemMap(address, bytes, 0, handle, 0) && !cuMemRelease(handle) &&
                !cuMemSetAccess(address, bytes, &access, 1),
            "cannot map the cache; is the daemon on this process's first GPU?");
    return (char *)address;
#else
    (void)fd, (void)bytes;
    require(false, "the daemon is on a GPU; build this example with the CUDA toolkit");
    return NULL;
#endif
}

/* Opens the daemon's device, and returns layer 0 of K and V. */
static void map_cache(attnd_pool_t pools[2]) {
    int fd = -1;
    cJSON *layout = ask("POST", CACHE "/map", "", &fd);
    require(layout && fd >= 0, "the cache cannot be mapped");
    size_t bytes = (size_t)number(layout, "byte_size");
    bool on_cpu = strcmp(cJSON_GetStringValue(cJSON_GetObjectItem(layout, "device")), "cpu") == 0;
    must(attnd_device_open(on_cpu ? "cpu" : "cuda", NULL, &device));
    char *memory = on_cpu ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                          : map_gpu_memory(fd, bytes);
    require(memory != MAP_FAILED, "cannot map the cache");
    close(fd);
    for (int i = 0; i < 2; i++) {
        const cJSON *pool = cJSON_GetArrayItem(cJSON_GetObjectItem(layout, "pools"), i);
        const cJSON *strides = cJSON_GetObjectItem(pool, "strides");
        pools[i] = (attnd_pool_t){memory + number(pool, "offset"), entry(strides, 1),
                                  entry(strides, 2), entry(strides, 3)};
    }
    cJSON_Delete(layout);
}

/* ---- A step ---- */

/* Device memory, filled from `contents` if there are any. */
static void *on_device(const void *contents, size_t bytes) {
    void *memory;
    must(attnd_malloc(device, bytes, &memory));
    if (contents)
        must(attnd_copy(device, memory, contents, bytes, NULL));
    return memory;
}

/* A page that the sequence shares with a fork is replaced by a copy before it is written. */
static void make_copies(const cJSON *lease, const attnd_pool_t pools[2]) {
    const cJSON *copy;
    cJSON_ArrayForEach(copy, cJSON_GetObjectItem(lease, "copies")) {
        for (int i = 0; i < 2; i++) {
            uint16_t *pages = pools[i].data;
            int64_t stride = pools[i].page_stride;
            must(attnd_copy(device, pages + entry(copy, 1) * stride,
                            pages + entry(copy, 0) * stride,
                            sizeof *pages * PAGE_SIZE * (size_t)pools[i].token_stride, NULL));
        }
    }
}

/* Writes the token at `position`, and returns its attention. A real frontend allocates once. */
static float decode(attnd_plan_t *plan, const cJSON *lease, const attnd_pool_t pools[2],
                    int32_t position) {
    int32_t pages[NUM_PAGES] = {0}, length = position + 1;
    for (int i = 0; i <= position / PAGE_SIZE; i++)
        pages[i] = (int32_t)entry(cJSON_GetObjectItem(lease, "kv_indices"), i);
    int64_t slot = (int64_t)pages[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
    union {
        float value;
        uint32_t bits;
    } x = {(float)length};
    uint16_t zeros[HEADS * DIM] = {0}, row[DIM];
    for (int i = 0; i < DIM; i++)
        row[i] = (uint16_t)(x.bits >> 16); /* BF16 is the top half of a float */

    must(attnd_paged_attention_plan(
        plan, &(attnd_paged_attention_problem_t){
                  .attention = {ATTND_BF16, HEADS, 1, DIM},
                  .batch = {1, PAGE_SIZE, (int32_t[]){0, 1}, (int32_t[]){0}, &length}}));
    const attnd_plan_info_t *info = attnd_plan_info(plan);
    attnd_launch_t launch = {.table = on_device(info->table, info->table_bytes),
                             .workspace = on_device(NULL, info->workspace_bytes)};
    void *q = on_device(zeros, sizeof zeros), *o = on_device(NULL, sizeof zeros);
    void *kv = on_device(row, sizeof row), *slots = on_device(&slot, sizeof slot);
    void *kv_indices = on_device(pages, sizeof pages);
    attnd_kv_append_t append = {
        .dtype = ATTND_BF16,
        .num_tokens = 1,
        .num_heads = 1,
        .k_dim = DIM,
        .v_dim = DIM,
        .page_size = PAGE_SIZE,
        .slots = slots,
        .k.data = kv,
        .v.data = kv,
        .k_pool = pools[0],
        .v_pool = pools[1],
    };
    attnd_paged_attention_tensors_t tensors = {
        .q.data = q,
        .k = pools[0],
        .v = pools[1],
        .num_pages = NUM_PAGES,
        .kv_indices = kv_indices,
        .o.data = o,
    };
    must(attnd_kv_append(device, &append, NULL));
    must(attnd_paged_attention_run(plan, &tensors, &launch));
    must(attnd_copy(device, row, o, sizeof row, NULL));
    must(attnd_synchronize(device, NULL)); /* the rows must be written before the commit */

    void *blocks[] = {launch.table, launch.workspace, q, o, kv, slots, kv_indices};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++)
        attnd_free(device, blocks[i]);
    x.bits = (uint32_t)row[0] << 16;
    return x.value;
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    require(argc == 2 && strlen(argv[1]) < sizeof address.sun_path, "give the daemon's socket");
    memcpy(address.sun_path, argv[1], strlen(argv[1]));
    connection = socket(AF_UNIX, SOCK_STREAM, 0);
    require(!connect(connection, (struct sockaddr *)&address, sizeof address), "cannot connect");

    char path[128], body[256];
    snprintf(body, sizeof body,
             "{\"kind\": \"gqa\", \"datatype\": \"BF16\", \"num_kv_heads\": 1, \"head_dim\": %d,"
             " \"page_size\": %d, \"num_pages\": %d}",
             DIM, PAGE_SIZE, NUM_PAGES);
    cJSON_Delete(ask("PUT", CACHE, body, NULL));
    attnd_pool_t pools[2];
    map_cache(pools);
    attnd_plan_t *plan;
    must(attnd_plan_create(device, &plan));

    /* A claim shuts out whoever wrote the sequence before, even a frontend that is only stalled. */
    snprintf(path, sizeof path, CACHE "/sequences/%d/claim", SEQ_ID);
    cJSON *claimed = ask("POST", path, "", NULL);
    int32_t length = claimed ? (int32_t)entry(cJSON_GetObjectItem(claimed, "lengths"), 0) : 0;
    long long epoch = claimed ? number(claimed, "epoch") : 0;
    cJSON_Delete(claimed);

    float result = 0;
    for (int step = 0; step < STEPS; step++, length++) {
        snprintf(body, sizeof body,
                 "{\"seq_ids\": [%d], \"start_pos\": [%d], \"counts\": [1], \"epochs\": [%lld]}",
                 SEQ_ID, length, epoch);
        cJSON *lease = ask("POST", CACHE "/leases", body, NULL);
        require(lease, "the cache has been deleted");
        make_copies(lease, pools);
        result = decode(plan, lease, pools, length);
        snprintf(path, sizeof path, CACHE "/leases/%lld/commit", (long long)number(lease, "lease"));
        cJSON_Delete(lease);
        cJSON *committed = ask("POST", path, "", NULL);
        require(committed, "the cache has been deleted");
        cJSON_Delete(committed);
    }
    printf("%d tokens attend to %g\n", length, result);
    attnd_plan_destroy(plan);
    attnd_device_close(device);
    return 0;
}
