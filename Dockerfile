FROM python:3.11-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /app && /app/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
COPY --from=build /app /app
ENV PATH=/app/bin:$PATH
USER 10001:10001
ENTRYPOINT ["orderflow"]
