# The orders example on one machine, with passwords that are only fit for trying it. It has not been run.
# It builds cdc-run, so it needs a checkout.
#
#   INSTANT_CLIENT=/path/to/instantclient docker compose --file deploy/compose.yaml up

services:
  oracle:
    image: gvenzl/oracle-free:23-slim
    environment:
      ORACLE_PASSWORD: for-trying
    ports: ["127.0.0.1:1521:1521"]
    volumes:
      - ./oracle/setup.sql:/container-entrypoint-initdb.d/1-setup.sql:ro
      - ./oracle/shop.sql:/container-entrypoint-initdb.d/2-shop.sql:ro
    healthcheck:
      test: ["CMD", "healthcheck.sh"]
      interval: 10s
      retries: 60

  mysql:
    image: mysql:8.4
    environment:
      MYSQL_ROOT_PASSWORD: for-trying
    ports: ["127.0.0.1:3306:3306"]
    healthcheck:
      test: ["CMD", "mysqladmin", "--host=127.0.0.1", "ping"]
      interval: 5s
      retries: 60

  elasticsearch:
    image: elasticsearch:8.17.0
    environment:
      discovery.type: single-node
      xpack.security.enabled: "false"
      ES_JAVA_OPTS: -Xms1g -Xmx1g
    ports: ["127.0.0.1:9200:9200"]
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:9200"]
      interval: 5s
      retries: 60

  kibana:
    image: kibana:8.17.0
    environment:
      ELASTICSEARCH_HOSTS: http://elasticsearch:9200
    ports: ["127.0.0.1:5601:5601"]
    depends_on: [elasticsearch]

  cdc-run:
    build: ..
    command: [/pipelines/orders.toml]
    environment:
      ORACLE_CONNECT: oracle:1521/FREEPDB1
      ORACLE_USER: cdc
      ORACLE_PASSWORD: open sesame
      MYSQL_URL: mysql://root:for-trying@mysql:3306/shop
      ELASTICSEARCH_URL: http://elasticsearch:9200
    volumes:
      - ../pipelines:/pipelines:ro
      - state:/var/lib/cdc-run
      - ${INSTANT_CLIENT:?name the folder of Oracle Instant Client}:/opt/oracle:ro
    restart: on-failure
    depends_on:
      oracle: { condition: service_healthy }
      mysql: { condition: service_healthy }
      elasticsearch: { condition: service_healthy }

volumes:
  state:
