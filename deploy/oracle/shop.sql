-- The orders example's tables, with invented rows.
WHENEVER SQLERROR EXIT FAILURE

ALTER SESSION SET CONTAINER = FREEPDB1;
CREATE USER shop IDENTIFIED BY "for-trying" DEFAULT TABLESPACE users QUOTA UNLIMITED ON users;
GRANT CREATE SESSION TO shop;

CREATE TABLE shop.products (
    id NUMBER(9) PRIMARY KEY,
    name VARCHAR2(255) NOT NULL,
    description VARCHAR2(512)
);
CREATE TABLE shop.orders (
    order_id NUMBER(9) PRIMARY KEY,
    order_date TIMESTAMP(3) NOT NULL,
    customer_name VARCHAR2(255) NOT NULL,
    price NUMBER(10, 5) NOT NULL,
    product_id NUMBER(9) NOT NULL,
    order_status NUMBER(1) NOT NULL
);
ALTER TABLE shop.products ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS;
ALTER TABLE shop.orders ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS;
GRANT SELECT, FLASHBACK ON shop.products TO cdc;
GRANT SELECT, FLASHBACK ON shop.orders TO cdc;

INSERT INTO shop.products VALUES (101, 'kettle', '1.5 litres, steel');
INSERT INTO shop.orders VALUES (10001, SYSTIMESTAMP, 'corner bakery', 50.5, 101, 0);
COMMIT;
