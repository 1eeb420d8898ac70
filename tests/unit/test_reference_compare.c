#include "kernels/reference/compare.h"
#include "tests/support/check.h"

TEST(a_comparison_passes_only_if_it_saw_rows_and_all_were_right) {
    float values[] = {1, 2};
    buffer_t got = {.dtype = ATTND_FP32, .count = 2, .host = values};
    comparison_t o = compare_rows("o", 1e-3, 0);
    CHECK_FAILS(compare_verdict(&o), ATTND_DEVICE_ERROR, "no row of o was compared");
    compare_row(&o, &got, 0, (double[]){1, 2}, 2, "the right row");
    CHECK_OK(compare_verdict(&o));
    compare_row(&o, &got, 0, (double[]){1, 3}, 2, "the wrong row");
    CHECK_FAILS(compare_verdict(&o), ATTND_DEVICE_ERROR, "wrong in 1 of 2 rows");
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
