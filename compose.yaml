# A whole cluster on one machine: the page and the HTTP API at http://127.0.0.1:8000, the job API at 127.0.0.1:4222,
# and traces at http://127.0.0.1:16686.
name: midspan

x-service: &service
  build: .
  environment: &environment
    MIDSPAN_MODEL: ${MIDSPAN_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    MIDSPAN_QUANTIZE: ${MIDSPAN_QUANTIZE:-none}
    MIDSPAN_DRAFT_MODEL: ${MIDSPAN_DRAFT_MODEL:-}
    MIDSPAN_NATS_URL: nats://nats:4222
    MIDSPAN_OTLP_ENDPOINT: http://jaeger:4318
    # Only on the project's own network, and through the ports below.
    MIDSPAN_ALLOW_UNAUTHENTICATED: gateway,link
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/home/midspan/.cache
  depends_on:
    nats:
      condition: service_healthy
  healthcheck: &healthcheck
    test: [CMD, midspan, status]
    interval: 30s
    timeout: 15s
    # The first start downloads the model.
    start_period: 30m
  stop_grace_period: 35s
  restart: unless-stopped

services:
  nats:
    image: nats:2.12.1-alpine
    command: [nats-server, --http_port, "8222", --jetstream, --store_dir, /tmp]
    user: nobody
    # A volume takes its permissions from the image's folder, and this user may write only there.
    volumes:
      - jobs:/tmp
    ports: ["127.0.0.1:4222:4222"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
    restart: unless-stopped
  jaeger:
    image: jaegertracing/jaeger:2.11.0
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686/"]
      interval: 30s
    restart: unless-stopped
  scheduler:
    <<: *service
    command: [scheduler]
  edge:
    <<: *service
    command: [edge]
  cloud:
    <<: *service
    command: [cloud]
  gateway:
    <<: *service
    command: [gateway]
    environment:
      <<: *environment
      MIDSPAN_HTTP_HOST: 0.0.0.0
      MIDSPAN_API_KEY: ${MIDSPAN_API_KEY:-}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]

volumes:
  jobs:
  models:
