-- Prints the changes of a table from now on.

SET execution.checkpointing.interval = 3s;

CREATE TABLE products (
    ID INT NOT NULL,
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
    'table-name' = 'products',
    'scan.startup.mode' = 'latest-offset',
    'debezium.log.mining.strategy' = 'online_catalog'
);

SELECT * FROM products;
