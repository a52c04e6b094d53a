# kvfence and Redis in front of vLLM on an NVIDIA GPU. From this folder:
#
#   mkdir -m 700 secrets && openssl rand -hex 32 > secrets/kvfence && chmod 644 secrets/kvfence
#   mkdir policies
#   docker compose run --rm --no-deps --user "$(id -u):$(id -g)" --volume "$PWD/policies:/new" \
#       kvfence init --upstream http://vllm:8000 /new
#   docker compose up --detach
#
# `init` prints the first tenant's key. The gateway's user must be able to read the secret, so it is the folder that
# keeps others out. MODEL chooses the model. The gateway speaks plain HTTP, so it is published on loopback; set PUBLISH
# (to 0.0.0.0:8080, say) only where something in front of it terminates TLS.
name: kvfence

services:
  kvfence:
    build: ..
    ports:
      - ${PUBLISH:-127.0.0.1:8080}:8080
    environment:
      KVFENCE_REDIS_URL: redis://redis:6379
      KVFENCE_SECRET_FILE: /run/secrets/kvfence
    secrets: [kvfence]
    volumes:
      - ./policies:/etc/kvfence:ro
    networks: [engine, store]
    depends_on: [redis, vllm]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  redis:
    image: redis:8-alpine
    # Redis's own eviction would let one tenant push out another's entries, and a copy on disk would outlive the TTL.
    command: [redis-server, --maxmemory, 2gb, --maxmemory-policy, noeviction, --save, "", --appendonly, "no"]
    networks: [store]
    restart: unless-stopped

  # Not published: whoever reaches the engine directly chooses their own salt.
  vllm:
    image: vllm/vllm-openai:v0.32.0
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
    volumes:
      - models:/root/.cache/huggingface
    networks: [engine]
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    restart: unless-stopped

networks:
  engine:
  store:
    internal: true

volumes:
  models:

secrets:
  kvfence:
    file: secrets/kvfence
