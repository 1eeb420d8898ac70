#!/bin/sh
# Builds the fuzz targets with clang, libFuzzer and sanitizers, and runs each for a while.
#
#   tests/fuzz/run.sh [SECONDS [NAME...]]
#
# A finding is left in build-fuzz/. Once it is fixed, add its file to corpus/NAME/.
set -eu
cd "$(dirname "$0")/../.."
seconds=${1:-5}
[ $# -gt 0 ] && shift
names=${*:-$(ls tests/fuzz/corpus)}

cmake -B build-fuzz -DCMAKE_C_COMPILER="${CLANG:-clang}" -DATTND_CUDA=OFF \
    -DATTND_SANITIZE=fuzzer-no-link,address,undefined \
    -DCMAKE_C_FLAGS=-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION >/dev/null
for name in $names; do
    cmake --build build-fuzz --parallel "$(nproc)" --target "fuzz_$name" >/dev/null
    mkdir -p "build-fuzz/corpus/$name"
    log=build-fuzz/$name.log
    if ! "build-fuzz/tests/fuzz/fuzz_$name" -max_total_time="$seconds" -timeout=120 -len_control=0 \
        -artifact_prefix="build-fuzz/$name-" "build-fuzz/corpus/$name" "tests/fuzz/corpus/$name" \
        2>"$log"; then
        tail -n 80 "$log"
        exit 1
    fi
    echo "fuzz_$name: $(tail -n 1 "$log")"
done
