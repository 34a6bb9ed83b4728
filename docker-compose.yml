# Qdrant for EasyLens banks, on loopback only. Set QDRANT_WRITE_KEY and QDRANT_READ_KEY first; see docs/operating.md.
#
#   docker compose up -d --wait                       one server, at http://127.0.0.1:6333
#   docker compose --profile cluster up -d --wait     three nodes as well, at ports 6343, 6353 and 6363
#   docker compose --profile gpu up -d --wait         vLLM as well, at http://127.0.0.1:8000; see docs/serving.md
#   docker compose --profile scan up -d --wait        a --scan-only node, at http://127.0.0.1:8001; see docs/study-service.md
#   docker compose --profile orthanc up -d orthanc    a DICOMweb server, at http://127.0.0.1:8042; see docs/export.md
name: easylens

x-environment: &environment
  QDRANT__SERVICE__API_KEY: ${QDRANT_WRITE_KEY:?set it to a secret of your own, for example with openssl rand -hex 32}
  QDRANT__SERVICE__READ_ONLY_API_KEY: ${QDRANT_READ_KEY:?set it to a second secret, for inference nodes}
  QDRANT__SERVICE__ENABLE_CORS: "false"
  QDRANT__TELEMETRY_DISABLED: "true"

x-server: &server
  image: qdrant/qdrant:v1.21.0
  restart: unless-stopped
  environment: *environment
  ulimits:
    nofile: 65536
  healthcheck:
    # The image has bash, but no curl.
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/6333 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && head -n 1 <&3 | grep -q ' 200 '
    interval: 5s
    timeout: 3s
    retries: 5
    start_period: 60s

x-node: &node
  <<: *server
  profiles: [cluster]
  networks: [cluster]
  environment:
    <<: *environment
    QDRANT__CLUSTER__ENABLED: "true"
    QDRANT__SERVICE__ENFORCE_INTERNAL_AUTH: "true"  # the peer port, 6335, requires the write key
    QDRANT__STORAGE__COLLECTION__REPLICATION_FACTOR: "3"
    QDRANT__STORAGE__COLLECTION__WRITE_CONSISTENCY_FACTOR: "2"

services:
  qdrant:
    <<: *server
    ports: ["127.0.0.1:6333:6333", "127.0.0.1:6334:6334"]
    volumes: ["qdrant:/qdrant/storage"]

  node-1:
    <<: *node
    command: ./qdrant --uri http://node-1:6335
    ports: ["127.0.0.1:6343:6333", "127.0.0.1:6344:6334"]
    volumes: ["node-1:/qdrant/storage"]

  # A restarted node isn't ready until it has peers, so the others wait only for the first to start.
  node-2:
    <<: *node
    command: ./qdrant --uri http://node-2:6335 --bootstrap http://node-1:6335
    depends_on: [node-1]
    ports: ["127.0.0.1:6353:6333", "127.0.0.1:6354:6334"]
    volumes: ["node-2:/qdrant/storage"]

  node-3:
    <<: *node
    command: ./qdrant --uri http://node-3:6335 --bootstrap http://node-1:6335
    depends_on: [node-1]
    ports: ["127.0.0.1:6363:6333", "127.0.0.1:6364:6334"]
    volumes: ["node-3:/qdrant/storage"]

  vllm:
    profiles: [gpu]
    build: .
    restart: unless-stopped
    depends_on:
      qdrant: {condition: service_healthy}
    # The shell asks for the key, since Compose would ask for it without this profile too.
    entrypoint: [sh, -c, ': "$${VLLM_API_KEY:?set it to a secret for the clients}"; exec easylens serve "$$@"', sh]
    command: [--host, 0.0.0.0, --restart-from, /var/lib/easylens/bank]
    environment:
      EASYLENS_BANK: http://qdrant:6333/${EASYLENS_BANK_NAME:-lung}
      QDRANT_API_KEY: ${QDRANT_READ_KEY}
      EASYLENS_ALLOW_CLEARTEXT_KEY: "1"  # Qdrant is on this file's own network
      VLLM_API_KEY: ${VLLM_API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/root/.cache", "restart:/var/lib/easylens"]
    shm_size: 8g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 5s
      retries: 5
      start_period: 30m

  scan:
    profiles: [scan]
    build: {context: ., dockerfile: Dockerfile.scan}
    restart: unless-stopped
    depends_on:
      qdrant: {condition: service_healthy}
    # Without VLLM_API_KEY, the node refuses this address.
    command: [--host, 0.0.0.0, --restart-from, /home/easylens/.cache/bank]
    environment:
      EASYLENS_BANK: http://qdrant:6333/${EASYLENS_BANK_NAME:-lung}
      QDRANT_API_KEY: ${QDRANT_READ_KEY}
      EASYLENS_ALLOW_CLEARTEXT_KEY: "1"  # Qdrant is on this file's own network
      VLLM_API_KEY: ${VLLM_API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["scan:/home/easylens/.cache"]  # the model, the bank's mirror and the jobs
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 5s
      retries: 5
      start_period: 30m

  orthanc:
    profiles: [orthanc]
    image: orthancteam/orthanc:24.12.0
    environment:
      DICOM_WEB_PLUGIN_ENABLED: "true"
      ORTHANC__DICOM_SERVER_ENABLED: "false"
      ORTHANC__AUTHENTICATION_ENABLED: "true"
      ORTHANC__REGISTERED_USERS: '{"${EASYLENS_DICOMWEB_USER:-easylens}": "${EASYLENS_DICOMWEB_PASSWORD:-}"}'
    # As above, the container itself refuses an empty password.
    entrypoint:
      - sh
      - -c
      - test -n "${EASYLENS_DICOMWEB_PASSWORD:+set}" && exec /docker-entrypoint.sh /tmp/orthanc.json; echo "Set EASYLENS_DICOMWEB_PASSWORD." >&2; exit 1
    ports: ["127.0.0.1:8042:8042"]
    volumes: ["orthanc:/var/lib/orthanc/db"]

networks:
  cluster:

volumes:
  orthanc:
  models:
  restart:
  scan:
  qdrant:
  node-1:
  node-2:
  node-3:
