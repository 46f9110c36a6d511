# Postgres, two replicas (ports 8080 and 8081) and, by profile, one engine. See docs/deployment.md.
name: orchestrator

x-orchestrator: &orchestrator
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-database: &database
  ORCHESTRATOR_DATABASE: postgresql://orchestrator@postgres/orchestrator
  PGPASSWORD: ${POSTGRES_PASSWORD:?make one with `openssl rand -hex 32`}

x-replica: &replica
  <<: *orchestrator
  restart: unless-stopped
  stop_grace_period: 45s # longer than drain_seconds
  depends_on:
    migrate:
      condition: service_completed_successfully
  environment:
    <<: *database
    ORCHESTRATOR_SECRET: ${ORCHESTRATOR_SECRET:?make one with `openssl rand -hex 32`, and keep it}
    ORCHESTRATOR_API_KEY: ${ORCHESTRATOR_API_KEY:?make one with `openssl rand -hex 32`}
    ORCHESTRATOR_PREVIOUS_SECRETS: ${ORCHESTRATOR_PREVIOUS_SECRETS:-}
    ORCHESTRATOR_ENGINE: ${ORCHESTRATOR_ENGINE:-http://engine:8000}
    ORCHESTRATOR_ALLOW_MCP: ${ORCHESTRATOR_ALLOW_MCP:-}
    HF_TOKEN: ${HF_TOKEN:-}

x-engine: &engine
  restart: unless-stopped
  ipc: host
  ulimits:
    memlock: -1
  networks:
    default:
      aliases: [engine]
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
    DO_NOT_TRACK: "1"
  volumes: ["models:/root/.cache/huggingface"]
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: orchestrator
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?make one with `openssl rand -hex 32`}
    volumes: ["log:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while it initialises, a temporary server answers on the socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, orchestrator]
      interval: 2s
      retries: 30

  migrate:
    <<: *orchestrator
    command: [db, upgrade]
    environment: *database
    depends_on:
      postgres:
        condition: service_healthy

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8080:8080"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8081:8080"]

  vllm:
    <<: *engine
    profiles: [vllm]
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.33.0}
    entrypoint: [vllm, serve]
    command: ["${MODEL:-Qwen/Qwen3-8B}", --host, 0.0.0.0, --port, "8000"]

  sglang:
    <<: *engine
    profiles: [sglang]
    image: ${SGLANG_IMAGE:-lmsysorg/sglang:v0.5.23}
    entrypoint: [python3, -m, sglang.launch_server]
    command: [--model-path, "${MODEL:-Qwen/Qwen3-8B}", --host, 0.0.0.0, --port, "8000"]

  trtllm:
    <<: *engine
    profiles: [trtllm]
    image: ${TRTLLM_IMAGE:-nvcr.io/nvidia/tensorrt-llm/release:1.2.1}
    command: [trtllm-serve, "${MODEL:-Qwen/Qwen3-8B}", --host, 0.0.0.0, --port, "8000"]

volumes:
  log:
  models:
