# From the checkout: docker build -f docker/controller.Dockerfile -t trimtab-controller:0.1.0 .
FROM python:3.11-slim AS build
RUN pip install uv
COPY . /source
WORKDIR /source
RUN UV_COMPILE_BYTECODE=1 sh docker/install-controller.sh /opt/trimtab

FROM python:3.11-slim
COPY --from=build /opt/trimtab /opt/trimtab
ENV PATH=/opt/trimtab/bin:$PATH
USER 65532:65532
CMD ["trimtab", "--help"]
