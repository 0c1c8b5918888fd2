# From the checkout: docker build -f docker/controller.Dockerfile -t trimtab-controller:VERSION .
ARG BASE=debian:bookworm-slim

FROM $BASE AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-pip \
    && pip install --quiet --target /opt/uv uv
COPY . /source
WORKDIR /source
RUN PATH=/opt/uv/bin:$PATH UV_COMPILE_BYTECODE=1 sh docker/install-controller.sh /opt/trimtab
# Clients for sources in a registry: "mlflow", "wandb" or both.
ARG REGISTRIES=""
RUN PATH=/opt/uv/bin:$PATH UV_COMPILE_BYTECODE=1 sh docker/add-registries.sh /opt/trimtab $REGISTRIES

FROM python
COPY --from=build /opt/trimtab /opt/trimtab
ENV PATH=/opt/trimtab/bin:$PATH
USER 65532:65532
CMD ["trimtab", "--help"]
