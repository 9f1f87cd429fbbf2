//! Tests that joins and merges follow a live source's DDL, by comparing them with SQL on that
//! source.

use crate::support::{Mysql, MysqlSource, Release, assert_same_rows, transform};

const TABLES: &str = "\
    CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(9), code INT NOT NULL); \
    CREATE TABLE orders (id INT PRIMARY KEY, product INT); \
    CREATE TABLE parts (n INT PRIMARY KEY, order_id INT, route INT, qty INT NOT NULL); \
    INSERT products VALUES (1, 'saw', 11), (2, 'axe', 12); INSERT orders VALUES (1, 1), (2, 2), (3, 9); \
    INSERT parts VALUES (1, 1, 7, 1), (2, 1, 8, 2), (3, 2, NULL, 3)";

/// Each is a migration, and the columns that `parts` then has beside `n` and `order_id`.
const MIGRATIONS: [(&str, &str); 6] = [
    (
        "ALTER TABLE parts DROP route; ALTER TABLE parts ADD route VARCHAR(9); INSERT parts VALUES (4, 2, 4, '007')",
        "qty route",
    ),
    (
        "ALTER TABLE parts DROP route, ADD note TEXT; ALTER TABLE parts ADD tax INT NOT NULL DEFAULT 19",
        "qty note tax",
    ),
    (
        "ALTER TABLE products ADD name2 VARCHAR(30); UPDATE products SET name2 = UPPER(name); \
         ALTER TABLE products DROP name; ALTER TABLE products RENAME COLUMN name2 TO name",
        "qty note tax",
    ),
    (
        "ALTER TABLE parts ADD id2 BIGINT; UPDATE parts SET id2 = 4 - order_id; \
         ALTER TABLE parts DROP order_id; ALTER TABLE parts RENAME COLUMN id2 TO order_id",
        "qty note tax",
    ),
    (
        "ALTER TABLE parts DROP PRIMARY KEY; ALTER TABLE parts ADD PRIMARY KEY (n, qty); ALTER TABLE parts MODIFY tax VARCHAR(9)",
        "qty note tax",
    ),
    (
        "ALTER TABLE products DROP PRIMARY KEY, ADD PRIMARY KEY (code); UPDATE products SET name = 'awl' WHERE id = 2",
        "qty note tax",
    ),
];

#[test]
fn joins_follow_migrations_with_a_run_after_each_statement_and_with_none() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(TABLES);
    let joins = transform(
        "enrich",
        r#"table = "orders", with = "products", on = { product = "id" }, columns = { label = "name" }"#,
    ) + &transform(
        "nest",
        r#"table = "orders", with = "parts", on = { id = "order_id" }, as = "parts""#,
    );
    let [eager, lazy] = [(); 2].map(|()| {
        let target = Mysql::new();
        let job = source.job(&format!("{joins}{}", target.sink("tables = [\"orders\"]")));
        job.once().succeeds();
        (job, target)
    });
    for (migration, columns) in MIGRATIONS {
        for statement in migration.split("; ") {
            source.run(statement);
            eager.0.once().succeeds();
        }
        lazy.0.once().succeeds();
        let members: String =
            columns.split(' ').map(|name| format!(", '{name}', {name}")).collect();
        let expected = source.rows(&format!(
            "SELECT o.id, p.name, CAST(CONCAT('[', COALESCE((SELECT GROUP_CONCAT(JSON_OBJECT('n', n, \
             'order_id', order_id{members}) ORDER BY n) FROM parts WHERE order_id = o.id), ''), ']') AS JSON) \
             FROM orders o LEFT JOIN products p ON p.id = o.product"
        ));
        for (_, target) in [&eager, &lazy] {
            assert_same_rows(
                migration,
                expected.clone(),
                target.rows("SELECT id, label, parts FROM orders"),
            );
        }
    }
}

#[test]
fn a_merge_follows_ddl_that_reaches_one_shard_after_the_other() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(
        "CREATE TABLE s1 (id INT PRIMARY KEY, v INT); CREATE TABLE s2 LIKE s1; \
         INSERT s1 VALUES (1, 10); INSERT s2 VALUES (1, 20)",
    );
    let merge = transform("rename", r#"table = "merged", origin = "shard""#);
    let [eager, lazy] = [(); 2].map(|()| {
        let target = Mysql::new();
        let job = source.job(&format!("{merge}{}", target.sink("")));
        job.once().succeeds();
        (job, target)
    });
    for (round, (ddl, columns)) in [
        ("RENAME COLUMN v TO w", "w"),
        ("ADD tax INT NOT NULL DEFAULT 19", "w, tax"),
        ("MODIFY w VARCHAR(20)", "w, tax"),
        ("RENAME COLUMN id TO number", "number, w, tax"),
    ]
    .into_iter()
    .enumerate()
    {
        for (shard, other) in [("s1", "s2"), ("s2", "s1")] {
            source.run(&format!("ALTER TABLE {shard} {ddl}"));
            eager.0.once().succeeds();
            let values = vec![format!("{round}{}", &shard[1..]) + "0"; source.columns(other).len()];
            source.run(&format!("INSERT {other} VALUES ({})", values.join(", ")));
            eager.0.once().succeeds();
        }
        lazy.0.once().succeeds();
        let expected = source.rows(&format!(
            "SELECT 'shop.s1', {columns} FROM s1 UNION ALL SELECT 'shop.s2', {columns} FROM s2"
        ));
        for (_, target) in [&eager, &lazy] {
            assert_same_rows(
                ddl,
                expected.clone(),
                target.rows(&format!("SELECT shard, {columns} FROM merged")),
            );
        }
    }
}
