/* CRC-32C (Castagnoli), as in iSCSI and ext4. */
#pragma once

#include "core/util.h"

/* Continues `crc`, which is 0 at first, over more bytes. */
uint32_t crc32c(uint32_t crc, const void *data, size_t bytes);
