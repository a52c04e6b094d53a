FROM python:3.13-slim AS build
RUN python -m venv /opt/kvfence
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
# Comma-separated: semantic, tokenizer, otel, grpc.
ARG EXTRAS=""
RUN --mount=type=cache,target=/root/.cache/pip /opt/kvfence/bin/pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.13-slim
RUN groupadd --gid 10001 kvfence && useradd --uid 10001 --gid 10001 --no-create-home kvfence
COPY --from=build /opt/kvfence /opt/kvfence
ENV PATH=/opt/kvfence/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/tmp/huggingface \
    KVFENCE_LISTEN=0.0.0.0:8080 \
    KVFENCE_POLICY=/etc/kvfence
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8080
# The certificate does not name loopback, and the check sends nothing secret.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", "\
import http.client, os, ssl, sys; \
port = int(os.environ['KVFENCE_LISTEN'].rpartition(':')[2]); \
gateway = http.client.HTTPSConnection('127.0.0.1', port, context=ssl._create_unverified_context()) \
if os.environ.get('KVFENCE_TLS_CERT') else http.client.HTTPConnection('127.0.0.1', port); \
gateway.request('GET', '/healthz'); \
sys.exit(gateway.getresponse().status != 200)"]
ENTRYPOINT ["kvfence"]
CMD ["serve"]
