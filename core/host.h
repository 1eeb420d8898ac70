/* What the machine, or the container within it, offers this process. */
#pragma once

#include "core/util.h"

BEGIN_C

/* The CPUs that this process may use. */
int host_cpus(void);

size_t host_total_bytes(void);

/* Memory that can be had without swapping, which includes the page cache. */
size_t host_available_bytes(void);

/* "AMD EPYC 9654", or "" if the system does not say. */
const char *host_cpu_model(char storage[256]);

END_C
