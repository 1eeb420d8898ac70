/* CRC-32C (Castagnoli), as in iSCSI and ext4. A target that includes this links attnd_crc32c. */
#pragma once

#include "core/util.h"

#include <isa-l/crc.h>

/* Continues `crc`, which is 0 at first, over more bytes. ISA-L takes a length of type int. */
static inline uint32_t crc32c(uint32_t crc, const void *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += GIB)
        crc = ~crc32_iscsi((unsigned char *)data + at, (int)min64(bytes - at, GIB), ~crc);
    return crc;
}
