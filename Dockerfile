# docker build -t forerun .
# docker run -p 127.0.0.1:8000:8000 -v forerun:/data forerun [OPTIONS of serve]
FROM python:3.12-bookworm AS build
COPY . /source
RUN python -m venv /opt/forerun && /opt/forerun/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm
COPY --from=build /opt/forerun /opt/forerun
RUN useradd --create-home --home-dir /data forerun
USER forerun
ENV PATH=/opt/forerun/bin:$PATH FORERUN_HOST=0.0.0.0 FORERUN_CACHE=/data/forerun HF_HOME=/data/huggingface
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["forerun", "serve"]
