# An image for a cluster's nodes. From the checkout:
#   docker build -f scripts/cluster/Dockerfile -t marl-harness .
FROM python:3.11-slim-bookworm

# KubeRay's health probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/marl-harness
COPY pyproject.toml requirements.lock README.md ./
COPY envs envs
COPY experiments experiments
COPY harness harness
RUN pip install --no-cache-dir --constraint requirements.lock .

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# Installs Melting Pot and its Lua engine into the cache now, so that a node needs no package index.
RUN python -m harness.train --exp coins --set env.engine=lua --dry-run > /dev/null
