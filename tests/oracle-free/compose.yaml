# Oracle Free for the live scenarios; see docs/developing.md. This file has not been run.
services:
  oracle:
    image: gvenzl/oracle-free:23-slim
    environment:
      ORACLE_PASSWORD: for-tests
    ports:
      - "127.0.0.1:1521:1521"
    volumes:
      - ../../deploy/oracle/setup.sql:/container-entrypoint-initdb.d/setup.sql:ro
    healthcheck:
      test: ["CMD", "healthcheck.sh"]
      interval: 10s
      retries: 60
