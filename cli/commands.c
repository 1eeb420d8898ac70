#include "cli/commands.h"

#include "kernels/device/device.h"
#include "server/address.h"

#include <cjson/cJSON.h>
#include <llhttp.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

enum { HEALTH_TIMEOUT_S = 5 };

static void print_device(const attnd_device_t *device) {
    printf("device     %s", device->name);
    if (device_is_gpu(device))
        printf(" (cuda:%d, sm_%d, %d SMs)\n", device->ordinal, device->compute_capability,
               device->num_units);
    else
        printf(" (cpu, %d threads)\n", device->num_units);
    if (device->why_cpu[0])
        printf("no GPU     %s\n", device->why_cpu);
    size_t free_bytes, total_bytes;
    if (device_memory(device, &free_bytes, &total_bytes) == ATTND_OK)
        printf("memory     %.1f GiB free of %.1f\n", (double)free_bytes / GIB,
               (double)total_bytes / GIB);
    printf("kernels    %s%s\n", attnd_device_family(device),
           device->family == FAMILY_SM90 ? ", then portable" : "");
}

attnd_status_t print_info(const settings_t *settings) {
    printf("attnd      %s\n", attnd_version());
    printf("built with %s\n", device_build_description());
    printf("libraries  libuv %s, llhttp %d.%d.%d, cJSON %s\n", uv_version_string(),
           LLHTTP_VERSION_MAJOR, LLHTTP_VERSION_MINOR, LLHTTP_VERSION_PATCH, cJSON_Version());
    attnd_device_t *device;
    TRY(settings_open_device(settings, &device));
    print_device(device);
    attnd_device_close(device);
    return ATTND_OK;
}

/* Reads the whole reply, or as much as fits. False, with errno set, if there was none. */
static bool ask_readiness(const address_t *address, char *reply, size_t capacity) {
    static const char request[] =
        "GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
    int fd = address_connect(address, HEALTH_TIMEOUT_S);
    if (fd < 0)
        return false;
    ssize_t bytes = send(fd, request, strlen(request), MSG_NOSIGNAL);
    if (bytes >= 0)
        bytes = recv(fd, reply, capacity - 1, MSG_WAITALL);
    int error = bytes == 0 ? ECONNRESET : errno == EAGAIN ? ETIMEDOUT : errno;
    close(fd);
    errno = error;
    reply[max64(bytes, 0)] = '\0';
    return bytes > 0;
}

attnd_status_t check_health(const settings_t *settings) {
    address_t address;
    TRY(address_parse(settings->listen.items[0], &address));
    char name[ADDRESS_TEXT_BYTES], reply[1024];
    address_format(&address, name);
    if (!ask_readiness(&address, reply, sizeof reply))
        return FAIL(ATTND_IO_ERROR, "no answer from %s: %s", name, strerror(errno));
    if (strncmp(reply, "HTTP/1.1 200 ", strlen("HTTP/1.1 200 ")) != 0) {
        const char *body = strstr(reply, "\r\n\r\n");
        return FAIL(ATTND_IO_ERROR, "%s is not ready: %s", name, body ? body + 4 : reply);
    }
    puts("ready");
    return ATTND_OK;
}
