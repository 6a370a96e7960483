# The demo as a cluster. The trainer has no access to the data, and learns from the workers alone.
#   docker compose --file docker/compose.yaml up --build --scale worker=3
#   docker compose --file docker/compose.yaml down --volumes
name: seqloader

x-worker-image: &worker-image
  build:
    context: ..
    dockerfile: docker/worker.Dockerfile

services:
  data:
    <<: *worker-image
    command: [seqloader, demo, --write-data, /data]
    volumes: ["data:/data"]
    healthcheck: { disable: true }

  keys:
    <<: *worker-image
    # keygen never replaces keys, so a second `up` goes on with those of the first.
    command: [sh, -c, "test -e /keys/client.secret || seqloader keygen /keys"]
    volumes: ["keys:/keys"]
    healthcheck: { disable: true }

  worker:
    <<: *worker-image
    # These replicas share one machine. On a host of its own, leave --processes out.
    command: [seqloader-worker, --processes, "1"]
    volumes: ["data:/data:ro", "keys:/keys:ro", "cache:/cache"]
    deploy:
      replicas: 2
    depends_on:
      data: { condition: service_completed_successfully }
      keys: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, seqloader, status, "127.0.0.1:7420", --keys, /keys, --timeout, "10"]
      interval: 10s
      timeout: 20s
      start_period: 60s
    restart: on-failure
    stop_grace_period: 20s # a worker drains for 8 s at most
    cap_drop: [ALL]

  trainer:
    build:
      context: ..
      dockerfile: docker/trainer.Dockerfile
    # The name `worker` resolves to every replica.
    command: [seqloader, demo, --workers, "worker:7420", --keys, /keys]
    volumes: ["keys:/keys:ro"]
    depends_on:
      worker: { condition: service_healthy }
    init: true # as process 1, Python would ignore SIGTERM
    cap_drop: [ALL]

volumes:
  cache:
  data:
  keys:
