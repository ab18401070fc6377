# From the checkout: docker build --file launch/Dockerfile --build-arg EXTRA=tpu --tag IMAGE .
FROM python:3.12-slim

# tpu, cuda, or cuda12 for a driver older than 580. JAX's wheels bring CUDA's libraries with them.
ARG EXTRA=tpu
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists
WORKDIR /opt/lbm-jax
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRA}]"

# Training then refuses to fall back to the CPU.
ENV LBM_PLATFORM=accelerator PYTHONUNBUFFERED=1
# As the first process, lbm would ignore SIGTERM until it trains.
ENTRYPOINT ["tini", "--", "lbm"]
