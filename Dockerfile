# docker build -t greenroom:0.1.0 .                                for CPUs
# docker build -t greenroom:0.1.0-cuda --build-arg DEVICE=cuda .   for NVIDIA cards
ARG DEVICE=cpu
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS tools
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/greenroom
ENV PATH=/opt/greenroom/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .

# torch is most of the image, so it has a layer that a change to the source leaves alone.
FROM tools AS torch-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch

FROM tools AS torch-cuda
RUN pip install -c constraints.txt torch

FROM torch-${DEVICE} AS build
ARG EXTRAS=mcp,remote,otel,transformers
COPY . .
# Without its kernels, Greenroom would still install, and run slowly.
RUN pip install -c constraints.txt ".[$EXTRAS]" && python -P -c "import greenroom.kernels.cpu._portable"

FROM ${BASE} AS base-cpu
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

# Triton compiles its launchers as it runs. The driver comes from the container runtime.
FROM base-cpu AS base-cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM base-${DEVICE}
RUN useradd --uid 10001 --user-group --home-dir /cache --create-home greenroom
COPY --from=build /opt/greenroom /opt/greenroom
ENV PATH=/opt/greenroom/bin:$PATH HOME=/cache
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
# As process 1, the server would ignore SIGTERM while it downloads a model.
ENTRYPOINT ["tini", "--", "greenroom"]
CMD ["--help"]
