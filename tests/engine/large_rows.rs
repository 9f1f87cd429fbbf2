//! Tests that a large row which was accepted can be updated, though an update holds it twice.

use serde_json::json;

use crate::support::{
    Capture, Job, Mysql, MysqlSource, OpenSearch, OracleTable, Release, transform,
};

#[test]
fn the_largest_rows_pass_through_plugins_and_joins_and_are_then_changed() {
    let (source, mysql, search) =
        (MysqlSource::new(Release::Mysql84), Mysql::new(), OpenSearch::new());
    // One order is large itself, and the other by its line.
    source.run(&format!(
        "CREATE TABLE products (id INT PRIMARY KEY, name TEXT); \
         CREATE TABLE orders (id INT PRIMARY KEY, product INT, qty INT, card TEXT, body LONGTEXT); \
         CREATE TABLE parts (n INT PRIMARY KEY, order_id INT, qty INT, body LONGTEXT); \
         INSERT products VALUES (1, 'saw'); \
         INSERT orders VALUES (1, 1, 1, '42', REPEAT('x ', {})), (2, NULL, 1, '42', ''); \
         INSERT parts VALUES (1, 2, 1, REPEAT('y ', 10000000))",
        (16 << 20) - 500
    ));
    let transforms = [
        transform("mask", r#"redact = ["card"]"#),
        transform(
            "enrich",
            r#"table = "orders", with = "products", on = { product = "id" }, columns = { label = "name" }"#,
        ),
        transform(
            "nest",
            r#"table = "orders", with = "parts", on = { id = "order_id" }, as = "parts""#,
        ),
    ];
    let only = "tables = [\"orders\"]";
    let job = source.job(&(transforms.concat() + &mysql.sink(only) + &search.sink(only)));
    job.once().succeeds();
    source.run("UPDATE orders SET qty = 2 WHERE id = 1; UPDATE products SET name = 'axe'; UPDATE parts SET qty = 3");
    job.once().succeeds();

    assert_eq!(
        mysql.rows("SELECT id, qty, card, label, MD5(body), parts->'$[0].qty', MD5(parts->>'$[0].body') FROM orders ORDER BY id"),
        source.rows(
            "SELECT o.id, o.qty, '***', p.name, MD5(o.body), l.qty, MD5(l.body) FROM orders o \
             LEFT JOIN products p ON p.id = o.product LEFT JOIN parts l ON l.order_id = o.id ORDER BY o.id"
        )
    );
    let fields = |id| {
        search.call("GET", &format!("orders/_source/{id}?_source_includes=qty,label,parts.qty"), "")
    };
    assert_eq!((&fields(1)["qty"], &fields(1)["label"]), (&json!(2), &json!("axe")));
    assert_eq!(fields(2)["parts"], json!([{"qty": 3}]));
}

#[test]
fn a_row_that_a_plugin_makes_too_large_to_change_is_refused_at_once() {
    let (table, mut capture) =
        (OracleTable::new("S.T", "ID", "ID NUMBER(9); V CLOB"), Capture::of(&[]));
    capture.define(&table).commit([table.insert(&format!("1|{}", "x".repeat(4100)))]);
    let grow =
        transform("compute", &format!("columns.V = \"REPLACE(V, 'x', '{}')\"", "y".repeat(8200)));
    Job::new(&grow).print(&capture).stops(&["S.T (ID=1)", "larger than the 32 MiB"]);
}
