# From the checkout: docker build -f docker/worker.Dockerfile -t trimtab-worker:0.1.0 .
FROM python:3.11-slim AS build
ARG ENGINE=gpu
RUN pip install uv
COPY . /source
WORKDIR /source
RUN UV_COMPILE_BYTECODE=1 sh docker/install-worker.sh /opt/engine "$ENGINE"

FROM python:3.11-slim
# vLLM compiles kernels when it starts, and NIXL reaches RDMA devices through libibverbs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libnuma1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/engine /opt/engine
ENV PATH=/opt/engine/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
