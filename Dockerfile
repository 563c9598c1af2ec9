ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Kernels are linked with g++. PACKAGES adds to it, such as g++-aarch64-linux-gnu for ARM devices.
ARG PACKAGES=
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ ${PACKAGES} \
 && rm -rf /var/lib/apt/lists/*

# The official image has no bytecode for the standard library, and its user could not write any.
RUN python3 -m compileall -q -x '/(tests?|site-packages|dist-packages)/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && python3 -m venv /opt/tunefleet
ENV PATH=/opt/tunefleet/bin:$PATH

# Dependencies first, so that a change to the source does not install them again.
# EXTRAS=cuda adds what building for a GPU and measuring on one need.
ARG EXTRAS=
COPY pyproject.toml constraints.txt /usr/src/tunefleet/
RUN cd /usr/src/tunefleet \
 && python -c 'import sys, tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
      print(*project["dependencies"], *(each for extra in sys.argv[1:] for each in project["optional-dependencies"][extra]), sep="\n")' \
      ${EXTRAS} > requirements.txt \
 && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt hatchling
COPY . /usr/src/tunefleet/
RUN pip install --no-cache-dir --no-deps --no-build-isolation /usr/src/tunefleet

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home tunefleet \
 && install --directory --owner tunefleet --group tunefleet /secrets /locks /blobs
USER 10001:10001
WORKDIR /home/tunefleet
ENV TUNEFLEET_HOST=0.0.0.0 TUNEFLEET_HEARTBEAT_FILE=/tmp/alive
EXPOSE 8000 5555
CMD ["tunefleet", "up"]
