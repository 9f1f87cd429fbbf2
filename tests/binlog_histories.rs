//! Writers run through the snapshot, SIGKILLs and restarts of the server. The targets must then
//! equal what the source itself gives for the pipeline's join.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use crate::support::{
    Mysql, Release, Search, Source, assert_same_rows, on_releases, seed, transform, wait_until,
};

const ORDERS: u32 = 12_000;
const PRODUCTS: u32 = 300;
const WRITERS: u64 = 3;
const TABLES: &str = "CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(40), sku INT UNIQUE); \
    CREATE TABLE orders (id INT PRIMARY KEY, product INT, price DECIMAL(8,2), INDEX (product)); \
    CREATE TABLE visits (product INT, n INT, INDEX (product))";
const JOIN: &str = "SELECT o.id, o.product, o.price, p.name FROM orders o \
    LEFT JOIN products p ON p.id = o.product WHERE o.price > 10";

fn change(rng: &mut Rng) -> String {
    let (order, product) = (rng.u32(..ORDERS), rng.u32(..PRODUCTS));
    let (price, other) = (f64::from(rng.u16(..5000)) / 100.0, rng.u32(..PRODUCTS));
    match rng.u8(..12) {
        0 => format!("REPLACE orders VALUES ({order}, {product}, {price})"),
        1 => format!("DELETE FROM orders WHERE id BETWEEN {order} AND {order} + 2"),
        2 => format!("UPDATE orders SET price = {price} WHERE id BETWEEN {order} AND {order} + 20"),
        3 => format!("UPDATE orders SET product = {product} WHERE id = {order}"),
        4 => format!("UPDATE IGNORE orders SET id = {} WHERE id = {order}", rng.u32(..ORDERS)),
        5 => format!("UPDATE products SET name = 'n{order}' WHERE id = {product}"),
        6 => format!("UPDATE IGNORE products SET id = {other} WHERE id = {product}"),
        7 => format!("REPLACE products VALUES ({product}, 'r{order}', {other})"),
        8 => format!("DELETE FROM products WHERE id = {product}"),
        9 => format!("INSERT visits VALUES ({product}, 0), ({product}, 0)"),
        10 => format!("UPDATE visits SET n = n + 1 WHERE product = {product} LIMIT 1"),
        _ => format!("DELETE FROM visits WHERE product = {product} LIMIT 1"),
    }
}

/// A deadlock or a restart ends its session, and it opens another.
fn write(url: &str, mut rng: Rng, (commits, is_over): (&AtomicU64, &AtomicBool)) {
    while !is_over.load(Relaxed) {
        let mut session = Mysql::connect(url);
        while let Some(own) = session.as_ref().ok().filter(|_| !is_over.load(Relaxed)) {
            let changes: Vec<_> = (0..rng.usize(1..5)).map(|_| change(&mut rng)).collect();
            let ending = if rng.u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" };
            if let Err(error) = own.try_run(&format!("BEGIN; {}; {ending}", changes.join("; "))) {
                session = Err(error);
            }
            commits.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(rng.u64(..12)));
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// Ends the writers, also where the test fails.
struct Ending<'e>(&'e AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn play(release: Release, options: &[&str]) {
    let (mut source, mysql, search) = (Source::with(release, options), Mysql::new(), Search::new());
    let mut rng = Rng::with_seed(seed(release as u64));
    let rows =
        |count: u32, row: fn(u32) -> String| (0..count).map(row).collect::<Vec<_>>().join(", ");
    source.run(&format!(
        "{TABLES}; INSERT products VALUES {}; INSERT orders VALUES {}; INSERT visits VALUES {}",
        rows(PRODUCTS, |id| format!("({id}, 'p{id}', {id})")),
        rows(ORDERS, |id| format!("({id}, {}, {})", id % PRODUCTS, id % 50)),
        rows(PRODUCTS * 10, |id| format!("({}, 0)", id % PRODUCTS)),
    ));
    // A row that were older than its neighbours would clash here.
    mysql.run("CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(40), sku INT UNIQUE)");
    let join = r#"table = "orders", with = "products", on = { product = "id" }, columns = { name = "name" }, into = "joined""#;
    let job = source.job(&format!(
        "chunk_rows = 50\n{}{}tables = [\"joined\"]\n{}{}",
        transform("enrich", join),
        transform("filter", "where = \"price > 10\""),
        mysql.sink(""),
        search.sink("tables = [\"joined\"]"),
    ));

    let (url, commits, is_over) =
        (source.server.url("root") + "/shop", AtomicU64::new(0), AtomicBool::new(false));
    let (mut log, mut kills_in_snapshot) = (String::new(), 0);
    thread::scope(|scope| {
        let _ending = Ending(&is_over);
        for _ in 0..WRITERS {
            let (url, rng, shared) = (&url, rng.fork(), (&commits, &is_over));
            scope.spawn(move || write(url, rng, shared));
        }
        wait_until("the writers run", || commits.load(Relaxed) > 20);
        let sequence = || mysql.number("SELECT MAX(sequence) FROM _cdc_run_position").unwrap_or(0);
        let mut rounds_left = 4;
        for round in 0.. {
            let (mut run, goal) = (job.spawn(&[]), sequence() + rng.u64(3..60));
            run.until("it has delivered", |_| sequence() >= goal);
            let is_copied = ["orders", "visits"]
                .iter()
                .all(|table| (run.log() + &log).contains(&format!("{table} is copied")));
            if round == 1 || rounds_left == 2 {
                source.restart(if round == 1 { "KILL" } else { "TERM" }, &[]);
                let goal = sequence() + 40;
                run.until("it goes on", |_| sequence() >= goal);
            }
            log += &run.log();
            (kills_in_snapshot, rounds_left) =
                (kills_in_snapshot + u32::from(!is_copied), rounds_left - u32::from(is_copied));
            if rounds_left == 0 {
                break;
            }
        }
    });
    job.once().succeeds();
    assert!(kills_in_snapshot >= 2 && log.contains("trying again"), "{log}");

    source.assert_equals(&mysql, &["orders", "products", "visits"]);
    assert_same_rows(
        "joined",
        source.rows(JOIN),
        mysql.rows("SELECT id, product, price, name FROM joined"),
    );
    let row = |text: &String| {
        let own: Value = serde_json::from_str(text).unwrap();
        let (price, name) =
            (own["price"].as_f64().unwrap(), own["name"].as_str().unwrap_or("NULL"));
        format!("{}|{}|{price:.2}|{name}", own["id"], own["product"])
    };
    assert_same_rows(
        "the index",
        source.rows(JOIN),
        search.sources("joined").iter().map(row).collect(),
    );
}

fn the_targets_end_equal_to_the_sources_join(release: Release) {
    play(release, &[]);
}
on_releases!(the_targets_end_equal_to_the_sources_join);

#[test]
fn they_do_so_with_no_gtids_too() {
    play(Release::Mysql84, &["--gtid-mode=OFF"]);
}
