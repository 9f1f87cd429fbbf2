-- Joins orders to their products, into Elasticsearch. With no server:
--
--   cdc-run pipelines/flink/enriched-orders.sql --replay pipelines/captures/orders.jsonl --print=table

SET 'execution.checkpointing.interval' = '3s';

CREATE TABLE products (
    ID INT,
    NAME STRING,
    DESCRIPTION STRING,
    PRIMARY KEY (ID) NOT ENFORCED
) WITH (
    'connector' = 'oracle-cdc',
    'hostname' = 'localhost',
    'port' = '1521',
    'username' = 'cdc',
    'password' = 'open sesame',
    'database-name' = 'XE',
    'schema-name' = 'SHOP',
    'table-name' = 'products'
);

CREATE TABLE orders (
    ORDER_ID INT,
    ORDER_DATE TIMESTAMP(3),
    CUSTOMER_NAME STRING,
    PRICE DECIMAL(10, 2),
    PRODUCT_ID INT,
    ORDER_STATUS BOOLEAN
) WITH (
    'connector' = 'oracle-cdc',
    'hostname' = 'localhost',
    'port' = '1521',
    'username' = 'cdc',
    'password' = 'open sesame',
    'database-name' = 'XE',
    'schema-name' = 'SHOP',
    'table-name' = 'orders'
);

CREATE TABLE enriched_orders (
    ORDER_ID INT,
    ORDER_DATE TIMESTAMP(3),
    CUSTOMER_NAME STRING,
    PRICE DECIMAL(10, 2),
    PRODUCT_ID INT,
    ORDER_STATUS BOOLEAN,
    PRODUCT_NAME STRING,
    PRODUCT_DESCRIPTION STRING,
    PRIMARY KEY (ORDER_ID) NOT ENFORCED
) WITH (
    'connector' = 'elasticsearch-7',
    'hosts' = 'http://127.0.0.1:9200',
    'index' = 'enriched_orders'
);

INSERT INTO enriched_orders
SELECT o.*, p.NAME, p.DESCRIPTION
FROM orders AS o
LEFT JOIN products AS p ON o.PRODUCT_ID = p.ID;
