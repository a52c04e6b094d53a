# kvfence and Redis in front of vLLM on an NVIDIA GPU. docs/deployment.md has the steps.
name: kvfence

services:
  kvfence:
    build:
      context: ..
      args:
        EXTRAS: ${EXTRAS:-}
    # Plain HTTP, hence loopback. The admin port is never for tenants.
    ports:
      - ${PUBLISH:-127.0.0.1:8080}:8080
      - 127.0.0.1:8081:8081
    environment:
      KVFENCE_REDIS_URL_FILE: /run/secrets/redis-url
      KVFENCE_DATABASE_URL: sqlite:////var/lib/kvfence/kvfence.db
      KVFENCE_AUDIT_LOG: /var/lib/kvfence/audit.jsonl
      KVFENCE_SECRET_FILE: /run/secrets/kvfence
      KVFENCE_ADMIN_LISTEN: 0.0.0.0:8081
      KVFENCE_ADMIN_KEY_FILE: /run/secrets/admin
      KVFENCE_GRACE_SECONDS: 600
      KVFENCE_WORKERS: ${WORKERS:-1}
    secrets: [kvfence, admin, redis-url]
    volumes:
      - ./policies:/etc/kvfence:ro
      - data:/var/lib/kvfence
    networks: [engine, store, monitoring]
    depends_on:
      redis: {condition: service_healthy}
      vllm: {condition: service_healthy}
    # Longer than KVFENCE_GRACE_SECONDS, with time to save the ledger and the audit log.
    stop_grace_period: 630s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  redis:
    image: redis:8-alpine
    # Redis's own eviction would let one tenant push out another's entries, and a copy on disk would outlive the TTL.
    command: [redis-server, /run/secrets/redis.conf, --maxmemory, 2gb, --maxmemory-policy, noeviction, --save, "", --appendonly, "no"]
    secrets: [redis.conf]
    networks:
      store: {aliases: [kvfence-redis]}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q NOAUTH"]
      interval: 5s
    restart: unless-stopped

  # Not published: whoever reaches the engine directly chooses their own salt.
  vllm:
    build:
      context: ../plugins/vllm
      dockerfile: ../../deploy/vllm.Dockerfile
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
    volumes:
      - models:/root/.cache/huggingface
    networks: [engine]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    restart: unless-stopped

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets:
      - {source: metrics, target: /etc/prometheus/metrics-key}
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./chart/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    networks: [monitoring]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana
    secrets: [grafana]
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/kvfence.yaml:ro
      - ./monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/kvfence.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/kvfence.json:ro
    networks: [monitoring]
    restart: unless-stopped

networks:
  engine:
  monitoring:
  store:
    internal: true

volumes:
  data:
  models:

secrets:
  kvfence:
    file: secrets/kvfence
  admin:
    file: secrets/admin
  grafana:
    file: secrets/grafana
  metrics:
    file: secrets/metrics
  redis.conf:
    file: secrets/redis.conf
  redis-url:
    file: secrets/redis-url
