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
INSERT INTO `_cdc_run_position` VALUES ('job','live','mysql',1,'d414532d-fd51-4cdf-910c-308316e49ded',2,'{\"gtids\":\"aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa:1-3\",\"location\":{\"created\":1798319290,\"file\":\"binlog.000001\",\"offset\":896},\"server\":\"720b3abf-0170-11f2-8f94-02fc00000001\",\"within\":null}');
CREATE TABLE `t` (
  `n` bigint DEFAULT NULL
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
INSERT INTO `t` VALUES (1),(2);
