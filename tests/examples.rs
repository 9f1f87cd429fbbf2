//! Runs every file in `pipelines`.

use std::fs;

use oracle_double::Flavor;

use crate::support::{Capture, Job, Mysql, Oracle, Search, in_repository};

const ORDERS: [&str; 3] = [
    "10001|2026-03-01 10:08:22.000|corner bakery|50.50000|102|0",
    "10002|2026-03-01 10:11:09.000|harbour café|15.00000|101|0",
    "10005|2026-03-02 09:01:05.000|river hostel|30.00000|102|1",
];
const PRODUCTS: [&str; 3] = [
    "101|kettle|1.5 litres, steel",
    "102|burr grinder|hand-cranked, for coffee",
    "103|teapot|NULL",
];

pub fn example(name: &str) -> Job {
    Job::from_file(fs::read(in_repository(&format!("pipelines/{name}.toml"))).unwrap())
}

/// The orders example, with the test's own targets.
pub fn orders(mysql: &Mysql, search: &Search) -> Job {
    let job = example("orders").set("MYSQL_URL", &mysql.url).set("ELASTICSEARCH_URL", &search.url);
    let kind = "type = \"elasticsearch\"\n";
    job.edit(kind, &format!("{kind}index = \"{}{{table}}\"\n", search.prefix));
    job
}

pub fn sample() -> Capture {
    let text = fs::read_to_string(in_repository("pipelines/captures/orders.jsonl")).unwrap();
    Capture::default().line(text.trim_end()).clone()
}

#[test]
fn every_example_prints_with_no_server_and_no_variable() {
    let paths =
        fs::read_dir(in_repository("pipelines")).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = paths.filter(|path| path.extension() == Some("toml".as_ref())).collect();
    assert_eq!(files.len(), 3, "give each example a test of its own below");
    for file in files {
        let job = Job::from_file(fs::read(file).unwrap());
        assert!(job.print(&sample()).succeeds().stdout.contains("+U PRODUCTS  ID=102"));
        assert!(!job.path(".cdc").exists());
    }
}

#[test]
fn the_readme_shows_rows_that_the_orders_example_prints() {
    let printed = example("orders").print(&sample()).succeeds().stdout;
    let readme = fs::read_to_string(in_repository("README.md")).unwrap();
    let shown: Vec<_> =
        readme.lines().filter(|line| line.starts_with(['+', '-']) && line.contains('=')).collect();
    assert!(shown.len() >= 2);
    for line in shown {
        let parts: Vec<_> = line.split('…').map(str::trim).collect();
        assert!(printed.lines().any(|row| parts.iter().all(|part| row.contains(part))), "{line}");
    }
}

#[test]
fn orders_fills_both_servers() {
    let (mysql, search) = (Mysql::new(), Search::new());
    orders(&mysql, &search).run(&sample()).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM orders"), ORDERS);
    assert_eq!(mysql.rows("SELECT * FROM products"), PRODUCTS);
    let documents = search.documents("enriched_orders");
    assert_eq!(documents.keys().collect::<Vec<_>>(), ["10001", "10002", "10005"]);
    assert_eq!(
        documents["10005"],
        r#"{"order_id":10005,"order_date":"2026-03-02T09:01:05","customer":"river hostel","price":30,"product_id":102,"product_description":"hand-cranked, for coffee","product_name":"burr grinder"}"#
    );
    assert!(documents["10001"].contains("burr grinder"));
}

#[test]
fn orders_runs_live_as_it_stands() {
    let (oracle, mysql, search) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new(), Search::new());
    oracle.create("PRODUCTS", "ID NUMBER(9) PRIMARY KEY, NAME VARCHAR2(40), DESCRIPTION CLOB");
    oracle.create(
        "ORDERS",
        "ORDER_ID NUMBER(9) PRIMARY KEY, CUSTOMER_NAME VARCHAR2(40), PRICE NUMBER(10,5), \
         PRODUCT_ID NUMBER(9), ORDER_STATUS NUMBER(1)",
    );
    oracle.run("INSERT INTO PRODUCTS VALUES (7, 'kettle', 'steel'); INSERT INTO ORDERS VALUES (1, 'bakery', 50.5, 7, 0)");
    let job = oracle.equip(orders(&mysql, &search));
    job.check().succeeds();
    job.once().succeeds();
    oracle
        .run("UPDATE PRODUCTS SET NAME = 'pot'; INSERT INTO ORDERS VALUES (2, 'hostel', 5, 7, 0)");
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT * FROM products"), ["7|pot|steel"]);
    assert_eq!(
        Vec::from_iter(search.documents("enriched_orders").into_values()),
        [
            r#"{"order_id":1,"customer":"bakery","price":50.5,"product_id":7,"product_description":"steel","product_name":"pot"}"#
        ]
    );
}

#[test]
fn oracle_to_mysql_copies_every_row() {
    let mysql = Mysql::new();
    example("oracle-to-mysql").set("MYSQL_URL", &mysql.url).run(&sample()).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM copy_of_orders WHERE order_id <> 10004"), ORDERS);
    assert_eq!(
        mysql.rows("SELECT customer_name FROM copy_of_orders WHERE order_id = 10004"),
        ["test account"]
    );
    assert_eq!(mysql.rows("SELECT * FROM copy_of_products"), PRODUCTS);
}

#[test]
fn oracle_to_console_shows_each_change_once() {
    let job = example("oracle-to-console");
    let printed = job.run(&sample()).succeeds().stdout;
    let signs: Vec<_> = printed.lines().map(|line| &line[..2]).collect();
    assert_eq!(signs.join(" "), "+I +I +I +I +I +I +I +I -U +U -D -U +U");
    job.run(&sample()).prints(&[]);
}
