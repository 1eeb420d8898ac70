/* Without libFuzzer: runs a target on each file named, and on some seeded mutations of it. */
#include "core/alloc.h"
#include "core/random.h"
#include "fuzz/support/fuzz.h"

#include <stdio.h>

enum { MOST_BYTES = 1 << 20, MUTATIONS = 40 };

int main(int argc, char **argv) {
    static uint8_t original[MOST_BYTES];
    uint64_t seed = 1;
    REQUIRE(argc > 1);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        REQUIRE(file != NULL);
        size_t size = fread(original, 1, sizeof original, file);
        fclose(file);
        printf("%s\n", argv[i]);
        fflush(stdout);
        for (int round = 0; round <= MUTATIONS && size; round++) {
            uint8_t *input = mem_alloc(size); /* of the exact size, for the sanitizers */
            memcpy(input, original, size);
            for (int change = 0; change < (round + 7) / 8; change++)
                input[random_next(&seed) % size] ^= (uint8_t)(1 << random_next(&seed) % 8);
            LLVMFuzzerTestOneInput(input, size);
            mem_free(input);
        }
    }
    return 0;
}
