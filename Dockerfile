# Targets: operator and trainer. scripts/images.py builds both.

# Any image with Python 3.11 or newer and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS python
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    HOME=/home/qnd PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Slim images ship no bytecode, and user 1000 could not save any: each start would compile anew.
RUN python3 -m venv /opt/venv \
 && (python -m compileall -qq -j0 "$(python -c 'import os; print(os.path.dirname(os.__file__))')" || true) \
 && echo 'qnd:x:1000:1000::/home/qnd:/bin/sh' >>/etc/passwd \
 && echo 'qnd:x:1000:' >>/etc/group \
 && install -d -o 1000 -g 1000 /home/qnd /app

# The lists are a stage of their own, so that other edits to pyproject.toml reinstall nothing.
FROM python AS requirements
COPY pyproject.toml /
RUN python -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('/pyproject.toml').read_text())['project']; \
lists = {'common': project['dependencies'], **project['optional-dependencies']}; \
[pathlib.Path(f'/{name}.txt').write_text('\n'.join(lines)) for name, lines in lists.items()]"

# Not PIP_CONSTRAINT, which would also bind the packages that a job adds.
FROM python AS pinned
COPY constraints.txt /opt/requirements/

FROM pinned AS common-dependencies
COPY --from=requirements /common.txt /opt/requirements/
RUN pip install -c /opt/requirements/constraints.txt -r /opt/requirements/common.txt

FROM common-dependencies AS trainer-dependencies
# 1 installs TensorFlow with the CUDA libraries.
ARG GPU=0
COPY --from=requirements /trainer.txt /gpu.txt /opt/requirements/
# Some packages ship files that are not valid Python; they are never imported.
RUN pip install --no-compile -c /opt/requirements/constraints.txt \
    -r "/opt/requirements/$([ "$GPU" = 1 ] && echo gpu || echo trainer).txt" \
 && (python -m compileall -qq -j0 /opt/venv/lib || true)
# injectRuntime copies packages to images of other Pythons. Only these have a module for each.
RUN cd /opt/venv/lib/*/site-packages && for version in 3.11 3.12 3.13 3.14; do \
    pip install -q -c /opt/requirements/constraints.txt --python-version $version --no-deps \
      --target /tmp/other rpds-py fastcrc && cp -n /tmp/other/rpds/*.so rpds \
      && cp -n /tmp/other/fastcrc/*.so fastcrc; rm -r /tmp/other || exit; done

FROM pinned AS package
RUN pip install -c /opt/requirements/constraints.txt hatchling
COPY pyproject.toml /src/
COPY api /src/api
COPY cli /src/cli
COPY client /src/client
COPY operator /src/operator
COPY trainer /src/trainer
# The epoch makes bytecode depend on content, not on file times that a copy may round.
RUN cd /src && touch README.md && hatchling build -t wheel \
 && SOURCE_DATE_EPOCH=0 pip install -q --no-deps --no-index --no-warn-script-location --prefix /package dist/*.whl

# OpenShift runs any user id, in group 0 and with no name: Python then asks $USER for one.
FROM common-dependencies AS operator
RUN chgrp 0 /home/qnd && chmod g=u /home/qnd
ENV USER=qnd
USER 1000:1000
EXPOSE 8080
ENTRYPOINT ["qnd-operator"]
COPY --from=package /package /opt/venv

FROM trainer-dependencies AS trainer
RUN chgrp 0 /home/qnd /app && chmod g=u /home/qnd /app
# GKE mounts the GPU driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV USER=qnd PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
USER 1000:1000
WORKDIR /app
ENTRYPOINT []
CMD ["python"]
COPY --chown=1000:0 examples /app/examples
COPY --from=package /package /opt/venv
