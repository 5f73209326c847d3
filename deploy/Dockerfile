# From the repository's root: docker build -f deploy/Dockerfile -t gpubus:0.1.0 .

FROM python:3.11-slim AS base
RUN groupadd --gid 65532 gpubus && useradd --uid 65532 --gid 65532 --create-home gpubus
ENV PATH=/opt/gpubus/bin:$PATH:/usr/local/nvidia/bin PYTHONUNBUFFERED=1
# Where the driver's folder is mounted on a node that has no container toolkit, as on GKE.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENTRYPOINT ["gpubus"]

FROM base AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY pipeline pipeline
COPY agents agents
COPY consumers consumers
COPY gpubus gpubus
RUN python -m venv /opt/gpubus && /opt/gpubus/bin/pip install --no-cache-dir .

# For docker-compose.yml. `gpubus up` installs Kubernetes into /cache on its first run.
FROM build AS local
RUN /opt/gpubus/bin/pip install --no-cache-dir '.[local]' \
    && install -d -o gpubus -g gpubus /cache /stack
ENV GPUBUS_CACHE_DIR=/cache
WORKDIR /stack
USER 65532:65532

# Last, so that it is the default. NVIDIA's runtime adds NVML to the agent's container.
FROM base AS gpubus
COPY --from=build /opt/gpubus /opt/gpubus
USER 65532:65532
