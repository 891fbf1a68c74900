# A user's image: the oldest supported TensorFlow, and no qnd. On Debian it has no `python` either.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS own
ENV PYTHONPATH=/opt/own
# The import compiles what a task needs, in a tenth of the time of all.
RUN python3 -m venv /tmp/pip \
 && /tmp/pip/bin/pip --python "$(command -v python3)" install -q --break-system-packages --no-compile \
    --no-cache-dir tensorflow-cpu==2.19.1 keras==3.10.0 wcmatch==10.1 \
 && rm -r /tmp/pip && python3 -c 'import tensorflow, keras' \
 && mkdir /opt/own && echo 'WORD = "mine"' >/opt/own/own_module.py
