-- The source of the mysql-* examples.
CREATE DATABASE store;
USE store;

CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(80) NOT NULL);
INSERT INTO products VALUES (101, 'kettle'), (102, 'grinder'), (103, 'teapot');

CREATE TABLE orders (
    id INT AUTO_INCREMENT PRIMARY KEY,
    customer VARCHAR(80) NOT NULL,
    product_id INT,
    quantity INT NOT NULL
);
INSERT INTO orders VALUES (1, 'corner bakery', 102, 2), (2, 'harbour café', 101, 12), (3, 'river hostel', 102, 5);
