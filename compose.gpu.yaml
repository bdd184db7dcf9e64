# Gives the cloud an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  cloud:
    image: midspan-cuda
    build:
      context: .
      args:
        TORCH: torch==2.13.0
        TORCH_INDEX: https://pypi.org/simple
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
