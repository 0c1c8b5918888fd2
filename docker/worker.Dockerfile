# From the checkout: docker build -f docker/worker.Dockerfile -t trimtab-worker:VERSION .
# The slow steps come first, so that a change to trimtab's own code repeats none of them.
ARG BASE=debian:bookworm-slim
FROM $BASE

# nvcc and Triton need g++ and Python's headers, and NIXL reaches RDMA devices through libibverbs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libnuma1 librdmacm1 python3-dev python3-pip \
    && rm -rf /var/lib/apt/lists/*

ARG ENGINE=gpu
WORKDIR /source
COPY docker/install-engine.sh docker/
COPY orchestrator/backends/local/engines orchestrator/backends/local/engines
RUN pip install --quiet --no-cache-dir --target /tmp/uv uv \
    && PATH=/tmp/uv/bin:$PATH UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 sh docker/install-engine.sh /opt/engine "$ENGINE" \
    && rm -r /tmp/uv
ENV PATH=/opt/engine/bin:$PATH

# Compute capabilities: Ada, Hopper and Blackwell. A GPU that is left out compiles its kernels at its first start.
ARG ARCHITECTURES="8.9 9.0 10.0"
COPY docker/kernels docker/kernels
COPY orchestrator/worker/gpu/toolkit.py docker/kernels/
COPY orchestrator/shared/gpu_checks.py docker/kernels/orchestrator/shared/
RUN if [ "$ENGINE" = gpu ]; then python docker/kernels/build.py $ARCHITECTURES; fi

# Clients for sources in a registry: "mlflow", "wandb" or both.
ARG REGISTRIES=""
COPY constraints.txt .
COPY docker/add-registries.sh docker/
RUN if [ -n "$REGISTRIES" ]; then pip install --quiet --no-cache-dir --target /tmp/uv uv \
    && PATH=/tmp/uv/bin:/usr/bin:/bin UV_NO_CACHE=1 sh docker/add-registries.sh /opt/engine $REGISTRIES \
    && rm -r /tmp/uv; fi

COPY docker/add-worker.sh docker/check-worker.sh docker/
COPY orchestrator/shared orchestrator/shared
COPY orchestrator/sources orchestrator/sources
COPY orchestrator/worker orchestrator/worker
RUN sh docker/add-worker.sh python \
    && if [ "$ENGINE" = gpu ]; then sh docker/check-worker.sh python; fi \
    && install -d -m 1777 /home/worker

# Any user can run it: libraries write below HOME, and torch fails for a user that has no name.
ENV HOME=/home/worker USER=worker
# GKE mounts the driver in this folder, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /
