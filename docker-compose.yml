# A whole cluster on one host. docs/compose.md explains the options.
name: tunefleet

x-environment: &environment
  TUNEFLEET_SECRETS_DIR: /secrets
  TUNEFLEET_ADMIN_TOKEN: ${TUNEFLEET_ADMIN_TOKEN:-}
  # Every container finds the same core lock, so none builds or searches during a timing.
  TUNEFLEET_LOCK_DIR: /locks
  # A container's own name is new each time, and would make a new device of the same cores.
  TUNEFLEET_MACHINE: ${TUNEFLEET_MACHINE:-compose}
  TUNEFLEET_CORES: ${TUNEFLEET_CORES:-}
  TUNEFLEET_BUILD_CHILDREN: ${TUNEFLEET_BUILD_CHILDREN:-}
  TUNEFLEET_SEARCH_CHILDREN: ${TUNEFLEET_SEARCH_CHILDREN:-}
  TUNEFLEET_BUILD_MEMORY_MB: ${TUNEFLEET_BUILD_MEMORY_MB:-}
  TUNEFLEET_RUN_MEMORY_MB: ${TUNEFLEET_RUN_MEMORY_MB:-}
  TUNEFLEET_LOG_LEVEL: ${TUNEFLEET_LOG_LEVEL:-}
  TUNEFLEET_BLOB_URL: ${TUNEFLEET_BLOB_URL:-}
  TUNEFLEET_BLOB_ACCESS_KEY: ${TUNEFLEET_BLOB_ACCESS_KEY:-}
  TUNEFLEET_BLOB_SECRET_KEY: ${TUNEFLEET_BLOB_SECRET_KEY:-}
  TUNEFLEET_SERVER: http://api:8000

x-logging: &logging
  driver: json-file
  options: {max-size: 20m, max-file: "3"}

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 5s
  start_period: 2m

x-container: &container
  # Built below, by `secrets`, and never taken from a registry.
  image: ${COMPOSE_PROJECT_NAME:-tunefleet}:local
  pull_policy: never
  init: true
  environment: *environment
  volumes: ["secrets:/secrets:ro", "locks:/locks", "blobs:/blobs"]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  logging: *logging

x-service: &service
  <<: *container
  restart: unless-stopped
  # Time for a worker to finish the batch in hand.
  stop_grace_period: 1m
  depends_on: &migrated
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  healthcheck:
    <<: *healthcheck
    test: find /tmp/alive -mmin -1 | grep -q .

x-cuda-service: &cuda-service
  <<: *service
  profiles: [gpu]
  image: ${COMPOSE_PROJECT_NAME:-tunefleet}:local-cuda

services:
  secrets:
    <<: *container
    build:
      context: .
      args: {PACKAGES: "${IMAGE_PACKAGES:-}"}
    pull_policy: build
    command: [tunefleet, secrets, create]
    volumes: ["secrets:/secrets"]
    network_mode: none

  postgres:
    image: postgres:17-bookworm
    init: true
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: tunefleet
      POSTGRES_PASSWORD_FILE: /secrets/postgres_password
    volumes: ["database:/var/lib/postgresql/data", "secrets:/secrets:ro"]
    shm_size: 256m
    logging: *logging
    depends_on: &secrets-exist
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *healthcheck
      # Over TCP, since the server that initialises the database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tunefleet]

  redis:
    image: redis:7.4-bookworm
    init: true
    restart: unless-stopped
    # It keeps nothing: the scheduler sends again whatever was lost.
    command: [redis-server, /secrets/redis.conf, --save, ""]
    volumes: ["secrets:/secrets:ro"]
    tmpfs: /data
    logging: *logging
    depends_on: *secrets-exist
    healthcheck:
      <<: *healthcheck
      test: REDISCLI_AUTH=$$(cat /secrets/redis_password) redis-cli ping | grep -q PONG

  migrate:
    <<: *container
    command: [tunefleet, migrate, --wait, "120"]
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *service
    command: [tunefleet, api]
    environment:
      <<: *environment
      TUNEFLEET_FLOWER_URL: ":${TUNEFLEET_FLOWER_PORT:-5555}"
    ports: ["${TUNEFLEET_HOST:-127.0.0.1}:${TUNEFLEET_PORT:-8000}:8000"]
    depends_on:
      <<: *migrated
      # A job that came before the first device would be refused.
      measure: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, 'exec 3<>/dev/tcp/127.0.0.1/8000 && printf "GET /readyz HTTP/1.0\r\n\r\n" >&3 && grep -q " 200 " <&3']

  scheduler:
    <<: *service
    command: [tunefleet, scheduler]

  build:
    <<: *service
    command: [tunefleet, worker, build]

  measure:
    <<: *service
    command: [tunefleet, worker, measure, --device, cpu]

  flower:
    <<: *service
    command: [tunefleet, flower]
    ports: ["${TUNEFLEET_HOST:-127.0.0.1}:${TUNEFLEET_FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, 'exec 3<>/dev/tcp/127.0.0.1/5555 && printf "GET /healthcheck HTTP/1.0\r\n\r\n" >&3 && grep -q " 200 " <&3']

  build-cuda:
    <<: *cuda-service
    build:
      context: .
      args: {EXTRAS: cuda}
    pull_policy: build
    command: [tunefleet, worker, build]

  measure-cuda:
    <<: *cuda-service
    command: [tunefleet, worker, measure, --device, "cuda:0"]
    depends_on:
      <<: *migrated
      build-cuda: {condition: service_started}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  database:
  secrets:
  locks:
  # Empty unless TUNEFLEET_BLOB_URL is /blobs.
  blobs:
