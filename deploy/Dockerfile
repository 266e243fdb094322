# One image for every role, on the CPU or a Hopper GPU. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t baton .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v baton-cache:/home/baton/.cache baton up
#
# CI has no container engine, so this file has not been built.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package baton

# All of CUDA that the image holds: NVRTC compiles the kernels at start, and NCCL joins GPUs that
# cannot write to each other. The container runtime brings the driver.
FROM python:3.11-slim-bookworm AS cuda
RUN pip install --no-cache-dir --target /cuda nvidia-cuda-nvrtc==13.0.88 nvidia-nccl-cu13==2.28.9

# With the verbs libraries NCCL can use InfiniBand and RoCE.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 --user-group baton \
    && install --directory --owner baton /home/baton/.cache
COPY --from=cuda /cuda/nvidia/cu13/lib/libnvrtc.so.13 /cuda/nvidia/cu13/lib/libnvrtc-builtins.so.13.0 /usr/local/lib/
COPY --from=cuda /cuda/nvidia/nccl/lib/libnccl.so.2 /usr/local/lib/
RUN ldconfig
COPY --from=build /src/target/release/baton /usr/local/bin/baton
USER 10001
# NCCL needs the driver's management library, which comes with `utility`.
ENV HOME=/home/baton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    BATON_HTTP=0.0.0.0:8000 \
    BATON_GRPC=0.0.0.0:50051
EXPOSE 8000 50051
ENTRYPOINT ["baton"]
CMD ["up"]
