# From the repository's root: docker build -f deploy/Dockerfile -t kvatlas .
ARG BASE=debian:12-slim

FROM $BASE AS build
WORKDIR /src
COPY . .
RUN ./run build && cmake --install build --component program --strip --prefix /out
RUN scripts/runtime-packages.sh /out/bin/kvatlas >/packages.txt

FROM $BASE
COPY --from=build /packages.txt /tmp/packages.txt
RUN apt-get update \
 && xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* /tmp/packages.txt \
 && useradd --uid 10001 --create-home --shell /usr/sbin/nologin kvatlas
COPY --from=build /out/bin/kvatlas /usr/local/bin/kvatlas
USER 10001:10001
EXPOSE 8090 9002
ENTRYPOINT ["kvatlas"]
# Beyond loopback the service needs a token, in KVATLAS_TOKEN or KVATLAS_TOKEN_FILE.
CMD ["serve", "--listen", "[::]:8090"]
