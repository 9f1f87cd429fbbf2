-- Copies a table of ../store.sql into another database.

CREATE TABLE source_products (
    id INT,
    name STRING,
    PRIMARY KEY (id) NOT ENFORCED
) WITH (
    'connector' = 'mysql-cdc',
    'hostname' = '127.0.0.1',
    'port' = '3306',
    'username' = 'root',
    'password' = '',
    'database-name' = 'store',
    'table-name' = 'products',
    'server-id' = '5400-5404'
);

CREATE TABLE catalogue (
    product_id INT,
    title STRING,
    PRIMARY KEY (product_id) NOT ENFORCED
) WITH (
    'connector' = 'jdbc',
    'url' = 'jdbc:mysql://127.0.0.1:3306/shop',
    'username' = 'root',
    'table-name' = 'catalogue'
);

INSERT INTO catalogue SELECT * FROM source_products;
