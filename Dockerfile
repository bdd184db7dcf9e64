# One image for all the services. The kernels are built for every instruction set, so it runs on any CPU of its kind.
FROM python:3.12.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
ARG TORCH=torch==2.13.0+cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/midspan && /opt/midspan/bin/pip install --no-deps "$TORCH" --index-url "$TORCH_INDEX"
COPY . /source
RUN /opt/midspan/bin/pip install "/source[all]"

FROM python:3.12.11-slim-bookworm
# Triton builds its launchers with a C compiler.
ARG PACKAGES=
RUN [ -z "$PACKAGES" ] || { apt-get update && apt-get install -y --no-install-recommends $PACKAGES; }
COPY --from=build /opt/midspan /opt/midspan
RUN useradd --create-home midspan && install -d -o midspan /home/midspan/.cache
USER midspan
ENV PATH=/opt/midspan/bin:$PATH
ENTRYPOINT ["midspan"]
