# From the repository's root: docker build -f deploy/Dockerfile -t raysample .
FROM python:3.14-slim

# KubeRay's health probes may call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv

# Into the image's own Python, so that `ray` is on the PATH of every shell that KubeRay starts.
ENV UV_PROJECT_ENVIRONMENT=/usr/local UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml uv.lock README.md ./
RUN uv sync --locked --inexact --no-dev --extra kubernetes --no-install-project
COPY configs configs
COPY raysample raysample
RUN uv sync --locked --inexact --no-dev --extra kubernetes --no-editable
COPY deploy/run-or-resume /usr/local/bin/

RUN useradd --create-home --uid 1000 raysample
USER 1000
WORKDIR /home/raysample
# Without this file, Ray's head probes three clouds' metadata addresses. Without the URL, it reports the opt-out.
RUN echo '{}' >ray_bootstrap_config.yaml
ENV HOME=/home/raysample RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:

CMD ["raysample", "--help"]
