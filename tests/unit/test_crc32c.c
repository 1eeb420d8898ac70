#include "core/crc32c.h"
#include "tests/support/check.h"

TEST(gives_the_standard_check_value) {
    CHECK(crc32c(0, "123456789", 9) == 0xE3069283);
    CHECK(crc32c(0, "", 0) == 0);
}

TEST(continues_from_any_split) {
    static const char text[] = "whole words go one way, and the bytes left over another";
    uint32_t whole = crc32c(0, text, sizeof text);
    for (size_t at = 0; at <= sizeof text; at++)
        CHECK(crc32c(crc32c(0, text, at), text + at, sizeof text - at) == whole);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
