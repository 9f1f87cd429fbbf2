CREATE TABLE `ORDERS` (
  `ORDER_ID` int NOT NULL,
  `ORDER_DATE` datetime(3) DEFAULT NULL,
  `CUSTOMER_NAME` varchar(255) DEFAULT NULL,
  `PRICE` decimal(10,5) DEFAULT NULL,
  `PRODUCT_ID` int DEFAULT NULL,
  `ORDER_STATUS` int DEFAULT NULL,
  `PART` bigint DEFAULT NULL,
  `NAME` varchar(255) DEFAULT NULL,
  PRIMARY KEY (`ORDER_ID`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
INSERT INTO `ORDERS` VALUES (10001,'2026-03-01 10:08:22.000','corner bakery',50.50000,102,0,-2,'grinder'),(10002,'2026-03-01 10:11:09.000','harbour café',15.00000,101,0,-3,'kettle'),(10005,'2026-03-02 09:01:05.000','river hostel',30.00000,102,1,6,'grinder');
CREATE TABLE `PRODUCTS` (
  `ID` int NOT NULL,
  `NAME` varchar(255) DEFAULT NULL,
  `DESCRIPTION` varchar(512) DEFAULT NULL,
  PRIMARY KEY (`ID`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
INSERT INTO `PRODUCTS` VALUES (101,'kettle','1.5 litres, steel'),(102,'grinder','hand-cranked, for coffee'),(103,'teapot',NULL);
CREATE TABLE `_cdc_run_position` (
  `pipeline` varchar(200) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
  `mode` varchar(16) NOT NULL,
  `sink` varchar(200) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
  `format` int unsigned NOT NULL,
  `lineage` varchar(64) NOT NULL,
  `sequence` bigint unsigned NOT NULL,
  `position` longtext NOT NULL,
  PRIMARY KEY (`pipeline`,`mode`,`sink`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
INSERT INTO `_cdc_run_position` VALUES ('job','replay','mysql',1,'8dde999c-569f-43e2-8ae3-10cf4c5a894d',1,'{\"digest\":649815092290369032,\"lines\":19}');
