# This file has not been built. For an Oracle source, mount Instant Client at /opt/oracle.

FROM rust:1.96-bookworm AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package cdc-run

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libaio1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --create-home --home-dir /var/lib/cdc-run cdc-run
COPY --from=build /source/target/release/cdc-run /usr/local/bin/
ENV LD_LIBRARY_PATH=/opt/oracle CDC_STATE=/var/lib/cdc-run/state
USER cdc-run
WORKDIR /var/lib/cdc-run
VOLUME /var/lib/cdc-run
ENTRYPOINT ["cdc-run"]
