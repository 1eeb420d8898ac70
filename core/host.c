#include "core/host.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What follows `key` on the first line of a small system file that starts with it; else "". */
static const char *read_setting(const char *path, const char *key, char line[static 256]) {
    FILE *file = fopen(path, "re");
    const char *value = "";
    while (file && !*value && fgets(line, 256, file))
        if (strncmp(line, key, strlen(key)) == 0) {
            line[strcspn(line, "\n")] = '\0';
            value = line + strlen(key) + strspn(line + strlen(key), " \t:");
        }
    if (file)
        fclose(file);
    return value;
}

int host_cpus(void) {
    cpu_set_t set;
    int64_t count = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set)
                                                                : sysconf(_SC_NPROCESSORS_ONLN);
    char line[256], *rest;
    int64_t quota = strtoll(read_setting("/sys/fs/cgroup/cpu.max", "", line), &rest, 10);
    int64_t period = strtoll(rest, NULL, 10);
    if (quota > 0 && period > 0)
        count = min64(count, ceil_div(quota, period));
    return (int)max64(count, 1);
}

size_t host_total_bytes(void) {
    char line[256];
    size_t total = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t quota = strtoull(read_setting("/sys/fs/cgroup/memory.max", "", line), NULL, 10);
    return quota && quota < total ? quota : total;
}

size_t host_available_bytes(void) {
    char line[256];
    size_t available =
        strtoull(read_setting("/proc/meminfo", "MemAvailable", line), NULL, 10) * KIB;
    size_t total = host_total_bytes();
    return available && available < total ? available : total;
}

const char *host_cpu_model(char storage[256]) {
    return read_setting("/proc/cpuinfo", "model name", storage);
}
