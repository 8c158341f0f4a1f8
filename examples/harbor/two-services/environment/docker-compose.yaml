# The agent works in `main`, which Harbor builds from the Dockerfile beside this file.
services:
  main:
    depends_on:
      stock:
        condition: service_healthy
  stock:
    build: stock
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/8000"]
      interval: 1s
      retries: 60
