#include "core/crc32c.h"

#include <pthread.h>
#include <string.h>

static const uint32_t POLYNOMIAL = 0x82F63B78; /* bits reversed */

/* tables[k][b] is the remainder of byte b followed by k zero bytes. */
static uint32_t tables[8][256];

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++)
                remainder = remainder >> 1 ^ (remainder & 1 ? POLYNOMIAL : 0);
            tables[k][byte] = remainder;
        }
    }
}

static uint64_t word_at(const uint8_t *bytes, size_t index) {
    uint64_t word;
    memcpy(&word, bytes + index * sizeof word, sizeof word);
    return word;
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t
add_words_sse42(uint64_t state, const uint8_t *bytes, size_t count) {
    for (size_t i = 0; i < count; i++)
        state = __builtin_ia32_crc32di(state, word_at(bytes, i));
    return (uint32_t)state;
}
#endif

static uint32_t add_words(uint32_t state, const uint8_t *bytes, size_t count) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2"))
        return add_words_sse42(state, bytes, count);
#endif
    for (size_t i = 0; i < count; i++) {
        uint64_t word = word_at(bytes, i) ^ state;
        state = 0;
        for (int k = 7; k >= 0; k--, word >>= 8)
            state ^= tables[k][word & 0xFF];
    }
    return state;
}

uint32_t crc32c(uint32_t crc, const void *data, size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    const uint8_t *at = data;
    uint32_t state = add_words(~crc, at, bytes / 8);
    for (size_t i = bytes - bytes % 8; i < bytes; i++)
        state = state >> 8 ^ tables[0][(state ^ at[i]) & 0xFF];
    return ~state;
}
