//! Tests that `cdc-run verify` finds each difference, reports no row in flight, and changes
//! nothing.

use fastrand::Rng;

use crate::support::examples::{orders, sample};
use crate::support::{
    Capture, Job, Mysql, MysqlSource, OpenSearch, OracleTable, Release, ShopPipeline, Writers,
    on_releases,
};

#[track_caller]
fn assert_differences(shop: &ShopPipeline, lines: &[&str]) {
    let printed = shop.job.call("verify", &[]).stops(&["rows differ", "--repair"]).stdout;
    let printed =
        printed.replace(&shop.mysql.database, "copy").replace(&shop.search.prefix, "search_");
    let mut found: Vec<_> =
        printed.lines().filter(|line| !line.ends_with("none differs")).map(str::trim).collect();
    let mut lines = lines.to_vec();
    found.sort_unstable();
    lines.sort_unstable();
    assert_eq!(found, lines);
}

fn tamper(shop: &ShopPipeline) {
    shop.mysql.run(
        "DELETE FROM joined WHERE id = 11; INSERT joined (id) VALUES (99); UPDATE joined SET name = 'P0' WHERE id = 12; \
         DELETE FROM visits WHERE product = 1 LIMIT 1; INSERT visits VALUES (2, 0)",
    );
    shop.search.call("DELETE", "joined/_doc/13", "");
    shop.search.call("PUT", "joined/_doc/by%20hand", "{}");
    shop.search.call("POST", "joined/_update/14", r#"{"doc":{"price":14.01}}"#);
}

const TAMPERED: [&str; 11] = [
    "sink mysql: copy.joined should have 9 rows; 1 missing, 1 extra, 1 different",
    "missing    id=11",
    "extra      id=99, not written by this pipeline",
    r#"different  id=12 in name (expected "p0", found "P0")"#,
    "sink mysql: copy.visits should have 30 rows; 1 missing, 1 extra, 0 different",
    "missing    product=1, n=0",
    "extra      product=2, n=0",
    "sink elasticsearch: search_joined should have 9 rows; 1 missing, 1 extra, 1 different",
    "missing    13",
    "extra      by hand, not written by this pipeline",
    "different  14 in price (expected 14, found 14.01)",
];

#[test]
fn a_row_that_is_deleted_added_or_altered_by_hand_is_found_and_mended() {
    let shop = ShopPipeline::small();
    assert_eq!(shop.job.call("verify", &[]).succeeds().stdout.matches("none differs").count(), 5);
    tamper(&shop);
    assert_differences(&shop, &TAMPERED);
    assert_differences(&shop, &TAMPERED);
    shop.job.call("verify", &["--repair", "--take-over"]).succeeds();
    shop.assert_is_right();
    shop.job.call("verify", &[]).succeeds();
    assert!(!shop.job.path(".cdc/job/live/scratch").exists());

    shop.source.run("UPDATE products SET name = 'new'");
    shop.job.once().succeeds();
    shop.assert_is_right();
}

#[test]
fn changes_that_a_stopped_pipeline_has_yet_to_deliver_are_not_blamed() {
    let shop = ShopPipeline::small();
    shop.source.run(
        "UPDATE products SET name = 'new' WHERE id = 1; DELETE FROM orders WHERE id = 12; \
         UPDATE orders SET id = 77 WHERE id = 14; TRUNCATE visits; CREATE TABLE late SELECT 1 n; \
         ALTER TABLE orders RENAME COLUMN product TO product, ADD note INT DEFAULT 3",
    );
    let printed = shop.job.call("verify", &[]).succeeds().stdout;
    assert!(printed.contains("in flight"), "{printed}");
    assert_eq!(shop.mysql.number("SELECT COUNT(*) FROM visits"), Some(30));

    shop.job.once().succeeds();
    shop.source.run("UPDATE products SET name = 'newer' WHERE id = 1");
    shop.mysql.run("DELETE FROM joined WHERE id = 11");
    let summary = format!(
        "sink mysql: {}.joined should have 8 rows; 1 missing, 0 extra, 0 different; 3 in flight and not checked",
        shop.mysql.database
    );
    let lines = [&summary, "missing    id=11"];
    let printed = shop.job.call("verify", &[]).stops(&["1 row differs"]).stdout;
    assert!(lines.iter().all(|line| printed.contains(line)), "{printed}");
}

#[test]
fn it_works_beside_a_running_pipeline_under_load() {
    let (sizes, mut rng) = ((2_000, 50), Rng::with_seed(1));
    let shop = ShopPipeline::new(MysqlSource::new(Release::Mysql84), Mysql::new(), sizes);
    shop.source.run("INSERT orders VALUES (5000, 5000, 20)");
    shop.job.once().succeeds();
    let (mut run, writers) =
        (shop.job.spawn(&[]), Writers::start(&shop.source, 2, sizes, &mut rng));
    run.until_logged("starts from");
    assert!(shop.job.call("verify", &[]).succeeds().stdout.contains("in flight"));

    shop.mysql.run("DELETE FROM joined WHERE id = 5000");
    assert!(
        shop.job
            .call("verify", &[])
            .stops(&["1 row differs"])
            .stdout
            .contains("missing    id=5000")
    );
    shop.job.call("verify", &["--repair"]).succeeds();
    assert_eq!(run.log().matches("starts from").count(), 1);
    drop(writers);
    run.stop().succeeds();
    shop.job.once().succeeds();
    shop.assert_is_right();
}

#[test]
fn a_capture_can_stand_in_for_the_source() {
    let (mysql, search) = (Mysql::new(), OpenSearch::new());
    let job = orders(&mysql, &search);
    job.run(&sample()).succeeds();
    job.call_on("verify", &sample()).succeeds();
    mysql.run("DROP TABLE products");
    assert!(
        job.call_on("verify", &sample())
            .stops(&["3 rows differ"])
            .stdout
            .contains("its target is missing")
    );
    job.call_on("resync", &sample()).succeeds();
    job.call_on("verify", &sample()).succeeds();
    job.run(&sample()).succeeds();
}

fn what_a_target_rightly_makes_of_a_value_is_no_difference(release: Release) {
    let (mysql, search) = (Mysql::on(release), OpenSearch::new());
    mysql.run(
        "CREATE TABLE T (ID BIGINT PRIMARY KEY, A DECIMAL(9,2), B DATETIME(2), C CHAR(9), D FLOAT(7,2), \
         E BINARY(4), F TIMESTAMP NULL, own INT DEFAULT 7)",
    );
    let table = OracleTable::new(
        "S.T",
        "ID",
        "ID NUMBER; A NUMBER; B TIMESTAMP(9); C VARCHAR2(9); D NUMBER; E RAW(4); F DATE; L CLOB",
    );
    let mut capture = Capture::of(&[&table]);
    let row = "1|1.005|2031-12-31 23:59:59.999|a  |1.127|CAFE|2031-04-05 06:07:08";
    capture.commit([table.insert(&format!("{row}|lob"))]);
    capture.commit([
        table.update(&format!("{row}|_"), &format!("{}|_", row.replace("1.005", "-2.675")))
    ]);
    let job = Job::new(
        &(mysql.sink("allow_rounding = true\ntimezone = \"+08:00\"")
            + &search.sink("case = \"lower\"")),
    );
    job.run(&capture).succeeds();
    job.call_on("verify", &capture).succeeds();
    mysql.run("UPDATE T SET L = 'LOB', own = 8");
    let printed = job.call_on("verify", &capture).stops(&["1 row differs"]).stdout;
    assert!(printed.contains("ID=1 in L (expected \"lob\", found \"LOB\")\n"), "{printed}");
}
on_releases!(what_a_target_rightly_makes_of_a_value_is_no_difference: Mysql84, Mariadb);

#[test]
fn a_table_with_a_renaming_in_flight_does_not_pass() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT t VALUES (1, 1), (2, 2)");
    let (job, target) = source.mirror("");
    target.run("DELETE FROM t WHERE id = 1");
    source.run("ALTER TABLE t RENAME COLUMN v TO w");
    assert!(
        job.call("verify", &[])
            .stops(&["not every table was judged"])
            .stdout
            .contains("DDL in flight")
    );
    job.call("verify", &["--repair"]).succeeds();
    assert_eq!(target.rows("SELECT * FROM t"), ["1|1", "2|2"]);
}
