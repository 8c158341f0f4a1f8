FROM python:3.13-slim
RUN useradd --create-home clerk && install -d -o clerk /app
COPY --chown=clerk orders.csv /tmp/
WORKDIR /app
