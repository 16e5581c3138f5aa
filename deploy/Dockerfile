# From the top of the clone: docker build --file deploy/Dockerfile --tag site .
FROM python:3.13-slim

COPY pyproject.toml README.md LICENSE /src/
COPY alembic /src/alembic
COPY queue_service_launcher.py /src/
COPY queue_service /src/queue_service
RUN pip install --no-cache-dir "/src[postgresql]" \
    && useradd --uid 10001 site \
    && install --directory --owner site /srv/outbox

# Put your own app here.
COPY examples/subscriptions/*.py /srv/site/
ENV QUEUE_SERVICE_APP=/srv/site/jobs.py SITE_OUTBOX=/srv/outbox PYTHONUNBUFFERED=1

USER 10001
CMD ["queue-service", "run"]
