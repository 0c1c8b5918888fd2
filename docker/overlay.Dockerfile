# trimtab's worker package over NVIDIA's own image, which has its kernels built already.
# From the checkout: docker build -f docker/overlay.Dockerfile -t trimtab-worker:VERSION .
ARG BASE=nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.6.1
FROM $BASE

# As in trimtab's own image: a pod's hostPath volumes belong to root, and only root is granted IPC_LOCK.
USER root
WORKDIR /opt/trimtab
COPY orchestrator/backends/local/engines/gpu.txt .
# LMCache is the one package that must differ from NVIDIA's choice. Pods call the interpreter `python`.
RUN python3 -m pip install --quiet --no-cache-dir --break-system-packages "$(grep ^lmcache== gpu.txt)" boto3 \
    && { command -v python || ln -s "$(command -v python3)" /usr/local/bin/python; }

COPY docker/add-worker.sh docker/check-worker.sh docker/
COPY orchestrator/shared orchestrator/shared
COPY orchestrator/sources orchestrator/sources
COPY orchestrator/worker orchestrator/worker
RUN sh docker/add-worker.sh python && sh docker/check-worker.sh python
WORKDIR /
