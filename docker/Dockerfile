# From the repository's root: docker build -f docker/Dockerfile -t responses-orchestrator:0.1.0 .

FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/orchestrator UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --extra code --extra otel --extra grpc --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --extra code --extra otel --extra grpc --no-editable

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --create-home --home-dir /data orchestrator
COPY --from=build /opt/orchestrator /opt/orchestrator
# It listens beyond loopback, so it needs a key: set ORCHESTRATOR_API_KEY.
ENV PATH=/opt/orchestrator/bin:$PATH HOME=/data ORCHESTRATOR_HOST=0.0.0.0 HF_HUB_DISABLE_TELEMETRY=1
USER 10001:10001
# Holds downloaded tokenizers, and the SQLite log if no database is given.
WORKDIR /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["orchestrator"]
CMD ["serve"]
