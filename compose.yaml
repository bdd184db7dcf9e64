# A whole cluster on one machine. Jobs go to 127.0.0.1:4222; traces are at http://127.0.0.1:16686.
name: midspan

x-service: &service
  build: .
  environment:
    MIDSPAN_MODEL: ${MIDSPAN_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    MIDSPAN_QUANTIZE: ${MIDSPAN_QUANTIZE:-none}
    MIDSPAN_NATS_URL: nats://nats:4222
    MIDSPAN_OTLP_ENDPOINT: http://jaeger:4318
  volumes:
    - models:/home/midspan/.cache
  depends_on: [nats, jaeger]
  restart: unless-stopped

services:
  nats:
    image: nats:2.12.1-alpine
    ports: ["127.0.0.1:4222:4222"]
    restart: unless-stopped
  jaeger:
    image: jaegertracing/jaeger:2.11.0
    ports: ["127.0.0.1:16686:16686"]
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

volumes:
  models:
