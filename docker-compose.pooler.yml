# In place of docker-compose.remote.yml, for more workers than PostgreSQL has connections for.
# PgBouncer takes PostgreSQL's name and port. See "Add many machines" in docs/compose.md.
services:
  secrets:
    build:
      # Its makers publish no image, so the stack's own gets Debian's build.
      args: {PACKAGES: "pgbouncer ${IMAGE_PACKAGES:-}"}
  postgres:
    networks:
      behind: {aliases: [postgres-server]}
  pgbouncer:
    image: ${COMPOSE_PROJECT_NAME:-tunefleet}:local
    pull_policy: never
    init: true
    restart: unless-stopped
    command: [/usr/sbin/pgbouncer, /secrets/pgbouncer.ini]
    volumes: ["secrets:/secrets:ro"]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    ulimits: {nofile: 16384}
    logging:
      driver: json-file
      options: {max-size: 20m, max-file: "3"}
    networks:
      behind:
      default: {aliases: [postgres]}
    ports: ["${SHARE_ADDRESS:?set it to this host's address on a private network}:5432:5432"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      interval: 10s
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5432"]
  migrate:
    depends_on:
      pgbouncer: {condition: service_started}
  redis:
    ports: ["${SHARE_ADDRESS}:6379:6379"]

networks:
  behind:
