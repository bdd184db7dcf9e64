# Adds the encoder for a model that takes images:
# MIDSPAN_MODEL=HuggingFaceTB/SmolVLM-256M-Instruct docker compose -f compose.yaml -f compose.images.yaml up
services:
  nats:
    volumes:
      - encoder-login:/credentials/encoder
  encoder:
    image: midspan
    pull_policy: never
    command: [encoder]
    depends_on:
      nats:
        condition: service_healthy
    environment:
      MIDSPAN_NATS_URL: nats://nats:4222
      MIDSPAN_NATS_CREDENTIALS: /credentials
      MIDSPAN_MODEL:
      MIDSPAN_REVISION:
      HF_TOKEN:
      HF_ENDPOINT:
    volumes:
      - encoder-login:/credentials/encoder:ro
      - models:/home/midspan/.cache
    restart: unless-stopped

volumes:
  encoder-login:
