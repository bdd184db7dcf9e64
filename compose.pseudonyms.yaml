# Turns pseudonyms on: docker compose -f compose.yaml -f compose.pseudonyms.yaml up
services:
  nats:
    volumes:
      - encoder-login:/credentials/encoder
  scheduler:
    environment:
      MIDSPAN_PSEUDONYMS: "on"
      MIDSPAN_PSEUDONYM_SECRET: /secret/pseudonym-secret.json
      MIDSPAN_ALLOW_OPT_OUT:
      MIDSPAN_ALLOW_IMAGES:
      MIDSPAN_HIDE_PUBLIC_NAMES:
    volumes:
      - pseudonym-secret:/secret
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
      MIDSPAN_NAME_MODEL:
      HF_TOKEN:
      HF_ENDPOINT:
    volumes:
      - encoder-login:/credentials/encoder:ro
      - models:/home/midspan/.cache
    restart: unless-stopped

volumes:
  encoder-login:
  pseudonym-secret:
