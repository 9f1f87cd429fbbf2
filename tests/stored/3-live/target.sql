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
INSERT INTO `_cdc_run_position` VALUES ('job','live','mysql',1,'5f9d7a3e-3ede-47ed-b0e1-075b59d0cd18',2,'{\"gtids\":\"aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa:1-4\",\"location\":{\"created\":1798506478,\"file\":\"binlog.000001\",\"offset\":1174},\"server\":\"48719b18-0324-11f2-8b92-02fc00000001\",\"within\":null}');
CREATE TABLE `t` (
  `n` bigint NOT NULL,
  `p` bigint DEFAULT NULL,
  `name` longtext,
  PRIMARY KEY (`n`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
INSERT INTO `t` VALUES (1,7,'pot');
