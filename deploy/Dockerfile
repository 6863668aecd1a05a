# From the repository's root: docker build -f deploy/Dockerfile -t changeover .
FROM python:3.15-slim AS build
COPY . /source
RUN python -m venv /opt/changeover \
 && /opt/changeover/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.15-slim
COPY --from=build /opt/changeover /opt/changeover
ENV PATH=/opt/changeover/bin:$PATH
USER 65532:65532
ENTRYPOINT ["changeover"]
CMD ["worker", "--listen=:8080"]
