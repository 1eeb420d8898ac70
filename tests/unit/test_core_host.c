#include "core/host.h"
#include "tests/support/check.h"

#include <stdio.h>
#include <string.h>

TEST(available_memory_counts_the_page_cache) {
    FILE *file = fopen("/proc/meminfo", "re");
    CHECK(file);
    char line[256];
    size_t available = 0;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, "MemAvailable:", 13) == 0)
            available = strtoull(line + 13, NULL, 10) * KIB;
    fclose(file);
    double want = (double)min64((int64_t)available, (int64_t)host_total_bytes());
    CHECK_NEAR((double)host_available_bytes(), want, want / 10);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
