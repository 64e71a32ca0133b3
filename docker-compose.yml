# The four secrets come from .env, which `make .env` fills with random ones.

x-broker: &broker
  TUNER_BROKER: amqp://tuner:${RABBITMQ_PASSWORD:?run make .env}@rabbitmq

x-worker: &worker
  environment: *broker
  # One folder of locks for the whole host, so that no two measurements share a core or a GPU.
  volumes: [locks:/var/lock/tuner]
  depends_on:
    rabbitmq: {condition: service_healthy}
  healthcheck:
    # Whether it holds a connection to port 5672 (0x1628).
    test: [CMD, grep, -qs, ":1628 01 ", /proc/net/tcp, /proc/net/tcp6]
    interval: 30s
    start_period: 30s
  init: true
  restart: unless-stopped
  stop_grace_period: 2m  # to finish the trial under way

services:
  server:
    build: {context: ., target: service}
    environment:
      <<: *broker
      TUNER_DB: postgresql://tuner:${POSTGRES_PASSWORD:?run make .env}@postgres/tuner
      TUNER_TOKEN: ${TUNER_TOKEN:?run make .env}
      TUNER_READ_TOKEN: ${TUNER_READ_TOKEN:?run make .env}
    ports: ["${TUNER_ADDRESS:-127.0.0.1}:8000:8000"]
    depends_on:
      postgres: {condition: service_healthy}
      rabbitmq: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 30s
      start_period: 30s
    init: true
    restart: unless-stopped

  worker:
    <<: *worker
    build: {context: ., target: service}
    command: [worker, --target, cpu]
    deploy: {replicas: 2}

  gpu-worker:
    <<: *worker
    build: {context: ., target: gpu}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  postgres:
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: tuner
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tuner]
      interval: 10s
    restart: unless-stopped

  rabbitmq:
    image: rabbitmq:4
    user: rabbitmq
    hostname: rabbitmq  # its data is filed under this name
    environment:
      RABBITMQ_DEFAULT_USER: tuner
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?run make .env}
    volumes: [rabbitmq:/var/lib/rabbitmq]
    healthcheck:
      # Not rabbitmq-diagnostics, which takes a core for a second while kernels are timed.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]
      interval: 10s
      start_period: 60s
    restart: unless-stopped

volumes:
  locks:
  postgres:
  rabbitmq:
