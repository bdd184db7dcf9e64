# Gives the cloud an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  cloud:
    build:
      context: .
      args:
        TORCH: torch==2.13.0
        TORCH_INDEX: https://pypi.org/simple
    environment:
      MIDSPAN_DEVICE: cuda
      # Quantised weights need the CPU kernels.
      MIDSPAN_QUANTIZE: none
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
