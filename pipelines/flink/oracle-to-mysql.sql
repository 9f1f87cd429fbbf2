-- Copies some of a table's columns into MySQL.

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
    'table-name' = 'ORDERS'
);

CREATE TABLE IF NOT EXISTS sales (
    id BIGINT PRIMARY KEY,
    is_shipped BOOLEAN,
    remark STRING,
    customer STRING,
    price DECIMAL(8, 1)
) WITH (
    'connector' = 'jdbc',
    'url' = 'jdbc:mysql://127.0.0.1:3306/shop?useSSL=false&rewriteBatchedStatements=true',
    'username' = 'root',
    'password' = '',
    'table-name' = 'sales'
);

INSERT INTO sales (customer, id, price, is_shipped)
SELECT UPPER(CUSTOMER_NAME), ORDER_ID, PRICE, ORDER_STATUS FROM orders WHERE PRICE > 10;
