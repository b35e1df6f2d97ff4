# The image of every Ray node. In the repository's root: docker build --file deploy/Dockerfile --tag tumorboard .
# Ray requires the same Python patch version on all nodes. Keep it equal to the one in cluster.yaml.
FROM python:3.14.8-slim

# LightGBM needs libgomp1, and KubeRay's health probes need wget.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/tumorboard
COPY constraints.txt pyproject.toml README.md ./
COPY platform platform
COPY search_spaces search_spaces

# Set this to the index of another build of torch, such as the one without CUDA.
ARG TORCH_INDEX_URL=""
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch torchvision; \
    fi && pip install --no-cache-dir --constraint constraints.txt '.[mlflow,onnx]'

# Without this file, Ray's head queries three cloud metadata addresses.
RUN useradd --create-home --uid 1000 tumorboard && echo '{}' > /home/tumorboard/ray_bootstrap_config.yaml
ENV HOME=/home/tumorboard RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
USER 1000
WORKDIR /home/tumorboard
CMD ["tumorboard", "--help"]
