//! Tests pipelines with several sources.

use fastrand::Rng;
use oracle_double::Flavor;

use crate::queries::query_into;
use crate::support::status::status_when;
use crate::support::{
    Job, Mysql, MysqlSource, Oracle, PRINT, Release, USER, assert_same_rows, transform,
};

const ORDERS: &str = "CREATE TABLE orders (id INT PRIMARY KEY, total INT)";

/// A `[[source]]` for all of `shop`, with more keys.
fn section(source: &MysqlSource, keys: &str) -> String {
    let url = source.server.url(USER);
    format!("[[source]]\ntype = \"mysql\"\nurl = \"{url}\"\ntables = [\"shop.*\"]\n{keys}\n")
}

fn shards() -> [MysqlSource; 2] {
    [(Release::Mysql84, 1), (Release::Mariadb, 2)].map(|(release, total)| {
        let source = MysqlSource::new(release);
        source.run(&format!("{ORDERS}; INSERT orders VALUES (1, {total})"));
        source
    })
}

fn merge() -> String {
    transform("rename", r#"schema = "shop", table = "all_orders", origin = "shard""#)
        + "tables = [\"*.orders\"]\n"
}

fn merged(target: &Mysql) -> Vec<String> {
    target.rows("SELECT shard, id, total FROM all_orders ORDER BY shard, id")
}

#[test]
fn joins_across_two_servers_stay_right_through_changes_cascades_ddl_and_kills() {
    let ([left, right], target, oracle) = (shards(), Mysql::new(), Mysql::new());
    let carriers = "CREATE TABLE carriers (id INT PRIMARY KEY); INSERT carriers VALUES (0), (1), (2);
        CREATE TABLE parcels (id INT PRIMARY KEY, order_id INT, carrier INT, FOREIGN KEY (carrier) REFERENCES carriers (id) ON DELETE CASCADE)";
    right.run(&format!("DROP TABLE orders; {carriers}"));
    oracle.run(&format!("{ORDERS}; INSERT orders VALUES (1, 1); {carriers}"));
    let query = "SELECT o.id, total, COUNT(p.id) n FROM orders o LEFT JOIN parcels p ON p.order_id = o.id GROUP BY o.id, total";
    let enrich = r#"table = "parcels", with = "orders", on = { order_id = "id" }, columns = { total = "total" }, into = "enriched""#;
    let job = Job::from_file(
        [
            section(&left, ""),
            section(&right, "name = \"depot\""),
            query_into("counts", query, "copy = true"),
            transform("enrich", enrich),
            target.sink(""),
        ]
        .concat(),
    );
    let mut random = Rng::with_seed(1);
    for round in 0..16 {
        let point = ["read", "forwarded", "backlogged", "transformed", "acknowledged"][round % 5];
        let run = job.crash_at(&format!("{point}:{}", random.u8(1..12)), &["job.toml"]);
        for step in 0..60 {
            let (id, value) = (random.u8(..20), random.u8(..20));
            let (source, statement) = match random.u8(..20) {
                _ if step == 30 && round % 5 == 2 => {
                    (&right, format!("ALTER TABLE parcels ADD c{round} INT"))
                }
                0..7 => (&left, format!("REPLACE orders VALUES ({id}, {value})")),
                7..10 => (&left, format!("DELETE FROM orders WHERE id = {id}")),
                10..19 => (
                    &right,
                    format!(
                        "REPLACE parcels (id, order_id, carrier) VALUES ({id}, {value}, {id} % 3)"
                    ),
                ),
                _ => (
                    &right,
                    format!(
                        "DELETE FROM carriers WHERE id = {id} % 3; INSERT carriers VALUES ({id} % 3)"
                    ),
                ),
            };
            source.run(&statement);
            oracle.run(&statement);
            std::thread::sleep(std::time::Duration::from_millis(15));
        }
        run.signal("KILL");
        let log = run.exit().stderr;
        assert!(!log.contains("error: "), "{log}");
    }
    job.once().succeeds();
    assert_same_rows("counts", oracle.rows(query), target.rows("SELECT id, total, n FROM counts"));
    let joined = "SELECT p.id, total FROM parcels p LEFT JOIN orders o ON o.id = order_id";
    assert_same_rows(
        "enriched",
        oracle.rows(joined),
        target.rows("SELECT id, total FROM enriched"),
    );
    job.call("verify", &[]).succeeds();
}

#[test]
fn a_source_that_is_away_holds_up_no_other_and_an_edit_backfills_from_both() {
    let ([east, mut west], target) = (shards(), Mysql::new());
    let sources = section(&east, "name = \"east\"") + &section(&west, "name = \"west\"");
    let job = Job::from_file(sources + &merge() + &target.sink(""));
    assert!(job.check().succeeds().stdout.contains("the source west: "));
    job.once().succeeds();
    assert_eq!(merged(&target), ["east_shop.orders|1|1", "west_shop.orders|1|2"]);

    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    west.server.stop("KILL");
    east.run("UPDATE orders SET total = 10");
    run.until("east's change", |_| target.number("SELECT SUM(total) FROM all_orders") == Some(12));
    let status = status_when(&job, &mut run, |status| status["waits_for"][0] == "the source west");
    assert!(status.to_string().contains("; west: "), "{status}");
    west.server.start_again(&[]);
    west.another_session().run("INSERT orders VALUES (2, 20)");
    run.until("west's change", |_| target.number("SELECT SUM(total) FROM all_orders") == Some(32));

    let filter = transform("filter", r#"where = "total > 5""#);
    run.until_backfilled(|| job.edit("[[sink]]", &format!("{filter}[[sink]]")));
    assert_eq!(merged(&target), ["east_shop.orders|1|10", "west_shop.orders|2|20"]);
}

#[test]
fn a_source_is_added_removed_and_added_again_while_the_pipeline_runs() {
    let ([first, second], target) = (shards(), Mysql::new());
    let job = first.job(&(merge() + &target.sink("")));
    job.once().succeeds();
    let (alone, added) = (job.pipeline(), section(&second, "name = \"west\""));
    let both = section(&first, "") + &added + &merge() + &target.sink("");
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    let steps = [
        (&both, "DO 0", &["shop.orders|1|1", "west_shop.orders|1|2"][..]),
        (&alone, "DO 0", &["shop.orders|1|1"]),
        (&both, "UPDATE orders SET id = 7", &["shop.orders|1|1", "west_shop.orders|7|2"]),
    ];
    for (pipeline, statement, rows) in steps {
        second.run(statement);
        job.write("job.toml", pipeline);
        run.until(&format!("{rows:?}"), |_| merged(&target) == rows);
    }
    run.stop().succeeds();
    job.once().succeeds();
    job.call("verify", &[]).succeeds();

    let late = section(&second, "name = \"late\"\nstart = \"latest\"");
    job.edit("[[transform]]", &format!("{late}[[transform]]"));
    job.once().stops(&["the source late is new", "take away its `start`"]);
}

#[test]
fn a_table_that_comes_back_with_its_source_loses_the_rows_that_were_deleted_meanwhile() {
    let ([first, second], target) = (shards(), Mysql::new());
    first.run("RENAME TABLE orders TO other");
    let (alone, added) =
        (section(&first, "") + &target.sink(""), section(&second, "name = \"west\""));
    let job = Job::from_file("");
    for (more, statement, rows) in
        [(&*added, "DO 0", ["1"]), ("", "UPDATE orders SET id = 7", ["1"]), (&added, "DO 0", ["7"])]
    {
        second.run(statement);
        job.write("job.toml", format!("{more}{alone}"));
        job.once().succeeds();
        assert_eq!(target.rows("SELECT id FROM orders"), rows);
    }
}

#[test]
fn a_renamed_source_takes_over_its_targets() {
    let ([first, second], target) = (shards(), Mysql::new());
    first.run("RENAME TABLE orders TO other");
    second.run("CREATE TABLE log (n INT); INSERT log VALUES (1), (2)");
    let job = Job::from_file(
        section(&first, "") + &section(&second, "name = \"west\"") + &target.sink(""),
    );
    job.once().succeeds();
    second.run("UPDATE orders SET id = 7; DELETE FROM log WHERE n = 1");
    job.edit("west", "depot");
    job.once().succeeds();
    second.assert_equals(&target, &["orders", "log"]);
}

#[test]
fn a_join_needs_every_snapshot_and_has_all_rows_once_it_gets_them() {
    let ([east, west], target) = (shards(), Mysql::new());
    let sources =
        section(&east, "name = \"east\"") + &section(&west, "name = \"west\"\nstart = \"latest\"");
    let query = "SELECT e.id FROM east_shop.orders e JOIN west_shop.orders w ON w.id = e.id WHERE w.total > 5";
    let job = Job::from_file(sources + &query_into("pairs", query, "") + &target.sink(""));
    job.once().stops(&["must begin with a snapshot"]);
    job.edit("start = \"latest\"", "");
    job.once().succeeds();
    job.edit("> 5", "> 0");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id FROM pairs"), ["1"]);
}

#[test]
fn a_new_source_does_not_pass_a_filter_by_and_a_file_is_no_such_source() {
    let ([first, second], target) = (shards(), Mysql::new());
    let filter = transform("filter", r#"where = "total > 5""#) + "tables = [\"shop.orders\"]\n";
    let job = Job::from_file(section(&first, "") + &filter + &merge() + &target.sink(""));
    job.once().succeeds();
    let alone = job.pipeline();
    job.write("job.toml", section(&second, "name = \"west\"") + &alone);
    let log = job.once().stderr;
    assert!(log.contains("error: ") && log.contains("looks like a copy of shop.orders"), "{log}");
    assert!(merged(&target).is_empty());

    job.write("more.jsonl", "");
    job.write(
        "job.toml",
        format!("[[source]]\nname = \"more\"\ntype = \"file\"\npath = \"more.jsonl\"\n{alone}"),
    );
    job.once().refuses(&["the source more is a file"]);
}

#[test]
fn oracle_is_joined_to_mysql_and_both_are_recorded() {
    let (oracle, mysql, target) =
        (Oracle::double(Flavor::Pdb, 1), MysqlSource::new(Release::Mysql84), Mysql::new());
    oracle.create("ITEMS", "ID NUMBER(9) PRIMARY KEY, NAME VARCHAR2(9)");
    oracle.run("INSERT INTO ITEMS VALUES (1, 'kettle')");
    mysql.run(&format!("{ORDERS}; INSERT orders VALUES (1, 5), (2, 6)"));
    let query = query_into(
        "named",
        "SELECT o.id, name FROM orders o JOIN erp_shop.items i ON i.id = o.id",
        "",
    );
    let job = oracle.job(&["items"], &[section(&mysql, ""), query, target.sink("")].concat());
    job.edit("[source]", "[[source]]\nname = \"erp\"");
    job.once().succeeds();
    oracle.run("INSERT INTO ITEMS VALUES (2, 'pan')");
    mysql.run("DELETE FROM orders WHERE id = 1");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id, name FROM named"), ["2|pan"]);

    job.call("record", &["-o", "both.jsonl", "--once"]).succeeds();
    let printed = job.spawn(&["--replay", "both.jsonl", "--print=table"]).wait().succeeds().stdout;
    assert!(printed.ends_with("\"pan\"\n") && printed.lines().count() == 1, "{printed}");
}

#[test]
fn each_source_has_its_own_start_and_a_backfill_leaves_out_only_what_that_did() {
    let ([east, west], target) = (shards(), Mysql::new());
    let sources =
        section(&east, "name = \"east\"") + &section(&west, "name = \"west\"\nstart = \"latest\"");
    west.run("RENAME TABLE orders TO visits");
    let job =
        Job::from_file(sources + &transform("filter", r#"where = "total > 5""#) + &target.sink(""));
    job.once().succeeds();
    west.run("INSERT visits VALUES (2, 9)");
    job.once().succeeds();
    job.edit("total > 5", "total > 0");
    job.once().succeeds();
    assert_eq!(
        [target.rows("SELECT id FROM orders"), target.rows("SELECT id FROM visits")],
        [["1"], ["2"]]
    );
}

#[test]
fn a_dead_letter_is_retried_from_its_own_source() {
    let ([east, west], target) = (shards(), Mysql::new());
    let sources = section(&east, "name = \"east\"") + &section(&west, "name = \"west\"");
    let divide = transform("compute", r#"columns = { part = "CAST(6 / (total - 2) AS INT)" }"#);
    let job = Job::from_file(
        sources + &divide + "on_error = \"dead-letter\"\n" + &merge() + &target.sink(""),
    );
    job.once().succeeds();
    let letters = || job.call("dead-letters", &["list"]).succeeds().stdout;
    assert!(letters().contains(r#""qualified_schema":"west_shop""#), "{}", letters());
    job.edit("total - 2", "total");
    job.once().succeeds();
    assert_eq!((merged(&target).len(), letters()), (2, String::new()));
}

#[test]
fn names_that_could_be_confused_are_refused() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(&format!("{ORDERS}; CREATE DATABASE east_shop; CREATE TABLE east_shop.orders LIKE orders; GRANT SELECT ON *.* TO cdc@'127.0.0.1'"));
    let with = |keys: &str| {
        let sources = section(&source, "").replace("shop.*", "*.orders") + &section(&source, keys);
        Job::from_file(sources + PRINT).once()
    };
    with("").refuses(&["job.toml:6", "needs a `name` of its own"]);
    with("name = \"a_b\"").refuses(&["job.toml:10", "only letters and digits"]);
    with("name = \"east\"")
        .refuses(&["east_shop.orders", "would be taken for one of the source east"]);
}
