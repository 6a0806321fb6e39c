# The commands, without torch. From the root of a clone:
#   docker build --file examples/docker/Dockerfile --tag ckptflow .
FROM python:3.12-slim

WORKDIR /src
COPY requirements-lean.txt constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt --requirement requirements-lean.txt boto3
COPY pyproject.toml README.md ./
COPY ckptflow ckptflow
COPY conf conf
COPY flows flows
COPY tasks tasks
RUN pip install --no-cache-dir --no-deps .

# These are writable under `docker run --user`, which has no home.
ENV PREFECT_HOME=/data/.prefect HF_HOME=/data/.huggingface
WORKDIR /data
ENTRYPOINT ["ckptflow"]
