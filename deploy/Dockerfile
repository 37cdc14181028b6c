# From the repository's root: docker build -f deploy/Dockerfile -t streammetrics .
FROM python:3.13-slim

# Kernels are cached for one kind of CPU. Naming it lets the image run on other machines than the
# one that built it. "generic" runs on all; x86-64-v3 needs AVX2.
ARG CPU=generic
ARG EXTRAS=serve,kafka,redis
ENV PATH=/opt/streammetrics/bin:$PATH \
    NUMBA_CACHE_DIR=/opt/streammetrics/kernels \
    NUMBA_CPU_NAME=$CPU \
    NUMBA_CPU_FEATURES="" \
    STREAMMETRICS_INTERPRET_SECONDS=0

COPY pyproject.toml requirements.lock README.md LICENSE /src/
COPY streammetrics /src/streammetrics
RUN python3 -m venv /opt/streammetrics \
    && pip install --no-cache-dir --constraint /src/requirements.lock "/src[$EXTRAS]" \
    && streammetrics compile
RUN useradd --uid 10001 streammetrics \
    && install -d -o streammetrics -m 700 /var/lib/streammetrics

USER 10001
WORKDIR /var/lib/streammetrics
VOLUME /var/lib/streammetrics
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python3", "-c", \
    "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["streammetrics", "serve", "--host", "0.0.0.0", "--state", "/var/lib/streammetrics"]
