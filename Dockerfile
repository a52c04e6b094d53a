FROM python:3.13-slim AS build
RUN python -m venv /opt/kvfence
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
RUN --mount=type=cache,target=/root/.cache/pip /opt/kvfence/bin/pip install -c constraints.txt .

FROM python:3.13-slim
RUN groupadd --gid 10001 kvfence && useradd --uid 10001 --gid 10001 --no-create-home kvfence
COPY --from=build /opt/kvfence /opt/kvfence
ENV PATH=/opt/kvfence/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    KVFENCE_LISTEN=0.0.0.0:8080 \
    KVFENCE_POLICY=/etc/kvfence
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", "\
import http.client, os, sys; \
gateway = http.client.HTTPConnection('127.0.0.1', int(os.environ['KVFENCE_LISTEN'].rpartition(':')[2])); \
gateway.request('GET', '/healthz'); \
sys.exit(gateway.getresponse().status != 200)"]
ENTRYPOINT ["kvfence"]
CMD ["serve"]
