# `make compose` writes the secrets to .env and starts this. Without them, nothing here starts.
name: orderflow

x-image: &image
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-broker: &broker amqp://orderflow:${RABBITMQ_PASSWORD:-}@rabbitmq:5672/

x-migration: &migration
  <<: *image
  depends_on:
    postgres: {condition: service_healthy}

# No service waits for the broker: that is what an outbox is for.
# A setting with no value is passed on from the environment or .env, if it is there.
x-service: &service
  <<: *image
  restart: unless-stopped
  stop_grace_period: 20s
  healthcheck:
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 5s
    timeout: 10s
    start_period: 30s

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, --wal_level=logical]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
      ORDERS_DATABASE_PASSWORD: ${ORDERS_DATABASE_PASSWORD:-}
      WAREHOUSE_DATABASE_PASSWORD: ${WAREHOUSE_DATABASE_PASSWORD:-}
    volumes:
      - postgres:/var/lib/postgresql
      - ./deploy/compose/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, which stays closed until the databases have been created.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      start_period: 60s

  rabbitmq:
    image: rabbitmq:4.2
    restart: unless-stopped
    # A node finds its data by its host name.
    hostname: rabbitmq
    user: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: orderflow
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-}
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, --quiet, check_port_connectivity]
      interval: 10s
      timeout: 15s
      start_period: 60s

  orders-migrate:
    <<: *migration
    command: [migrate, orders]
    environment: &orders-database
      ORDERS_DATABASE_URL: postgresql://orders:${ORDERS_DATABASE_PASSWORD:-}@postgres:5432/orders

  # Lists three prices in a new, empty shop, so that the examples in /docs work.
  orders-prices:
    <<: *image
    command: [demo-prices]
    depends_on:
      orders-migrate: {condition: service_completed_successfully}
    environment: *orders-database

  orders:
    <<: *service
    command: [serve, orders, --host=0.0.0.0, --port=8000]
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      orders-migrate: {condition: service_completed_successfully}
      orders-prices: {condition: service_completed_successfully}
    environment:
      <<: *orders-database
      ORDERS_BROKER_URL: *broker
      ORDERS_JWT_SECRET: ${ORDERS_JWT_SECRET:-}
      ORDERS_RELAY_MODE: ${RELAY_MODE:-poll}
      ORDERS_CONSOLE_PEERS: "http://warehouse:8000"
      ORDERS_CORS_ORIGINS:
      ORDERS_WEBHOOK_URL:
      ORDERS_WEBHOOK_SECRET:

  warehouse-migrate:
    <<: *migration
    command: [migrate, warehouse]
    environment: &warehouse-database
      WAREHOUSE_DATABASE_URL: postgresql://warehouse:${WAREHOUSE_DATABASE_PASSWORD:-}@postgres:5432/warehouse

  warehouse:
    <<: *service
    command: [serve, warehouse, --host=0.0.0.0, --port=8000]
    ports: ["127.0.0.1:8001:8000"]
    depends_on:
      warehouse-migrate: {condition: service_completed_successfully}
    environment:
      <<: *warehouse-database
      WAREHOUSE_BROKER_URL: *broker
      WAREHOUSE_JWT_SECRET: ${WAREHOUSE_JWT_SECRET:-}
      WAREHOUSE_RELAY_MODE: ${RELAY_MODE:-poll}
      WAREHOUSE_CONSOLE_PEERS: "http://orders:8000"
      WAREHOUSE_RESERVATION_SECONDS:

  # Not started with the rest: `docker compose run --rm orders-audit`.
  orders-audit:
    <<: *image
    profiles: [audit]
    command: [audit]
    environment:
      <<: [*orders-database, *warehouse-database]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Whoever reaches the port may look, and there is no account that could change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/dashboard.json
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro

volumes:
  postgres:
  rabbitmq:
