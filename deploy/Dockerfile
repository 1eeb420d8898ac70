# From the repository's root:  docker build -f deploy/Dockerfile -t attnd .
#
# The CUDA runtime is linked in and the driver comes from the host, so only the build needs CUDA.

FROM nvidia/cuda:13.0.0-devel-ubuntu22.04 AS cuda

FROM debian:12 AS build
COPY --from=cuda /usr/local/cuda-13.0 /usr/local/cuda
WORKDIR /src
COPY scripts/packages scripts/packages
RUN scripts/packages build
COPY . .
ARG CUDA=REQUIRED
ARG CUDA_ARCHS="80;89;90;100;120"
RUN cmake -B build -DATTND_CUDA="$CUDA" -DATTND_CUDA_ARCHS="$CUDA_ARCHS" -DATTND_TESTS=OFF \
 && cmake --build build --parallel "$(nproc)" --target attnd attnd_kernels \
 && cmake --install build --strip --prefix /staged

FROM debian:12-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends libcjson1 libisal2 libsodium23 libssl3 libuv1 \
 && rm -rf /var/lib/apt/lists \
 && install -d -o 65532 -g 65532 /var/lib/attnd /var/cache/attnd
COPY --from=build /staged/bin/attnd /usr/local/bin/attnd
# Beyond loopback the daemon needs ATTND_API_KEY_FILE, or --no-auth.
# Without a usable GPU it exits; ATTND_DEVICE=cpu asks for the CPU.
# GKE mounts the driver under /usr/local/nvidia, and does not tell the loader.
ENV ATTND_LISTEN=0.0.0.0:8000 \
    ATTND_DEVICE=cuda \
    ATTND_LOG_FORMAT=json \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20m CMD ["attnd", "health"]
ENTRYPOINT ["attnd"]
CMD ["serve"]
