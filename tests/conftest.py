"""With ATTND_REQUIRE_GPU=1, no daemon under test falls back on the CPU."""

import os

import gpu

if gpu.IS_REQUIRED:
    os.environ.setdefault("ATTND_DEVICE", "cuda")
