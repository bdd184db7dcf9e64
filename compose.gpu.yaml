# Gives the cloud an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  cloud:
    image: midspan-cuda
    build:
      context: .
      args:
        # Unlike PyPI's torch, a build for CUDA 12 needs no R580 driver.
        TORCH: torch==2.13.0+${TORCH_BUILD:-cu129}
        TORCH_INDEX: https://download.pytorch.org/whl/${TORCH_BUILD:-cu129}
        PACKAGES: gcc libc6-dev
    environment:
      MIDSPAN_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
