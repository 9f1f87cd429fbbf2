//! Tests keys that plugins generate, which need to be unique only at each commit.

use std::collections::BTreeMap;

use crate::support::{Capture, Job, Mysql, OpenSearch, OracleTable, transform};

fn seats() -> OracleTable {
    OracleTable::new("S.T", "ID", "ID NUMBER(9); SEAT NUMBER(9); NOTE CLOB")
}

fn by_seat() -> String {
    transform("extract-id", r#"columns = ["SEAT"]"#)
}

#[test]
fn random_transactions_with_passing_clashes_converge_through_a_join() {
    let people = OracleTable::new("S.T", "ID", "ID NUMBER(9); SEAT NUMBER(9); ROOM NUMBER(9)");
    let rooms = OracleTable::new("S.R", "ID", "ID NUMBER(9); NAME VARCHAR2(9)");
    let (mut capture, mut random) = (Capture::of(&[&people, &rooms]), fastrand::Rng::with_seed(5));
    capture.commit([rooms.insert("1|hall")]);
    let (mysql, search) = (Mysql::new(), OpenSearch::new());
    let job = Job::new(&format!(
        "{}tables = [\"t\"]\n{}{}{}",
        by_seat(),
        transform(
            "enrich",
            r#"table = "t", with = "r", on = { ROOM = "ID" }, columns = { N = "NAME" }"#
        ),
        mysql.sink(""),
        search.sink("")
    ));
    let mut seat_of = BTreeMap::<u32, u32>::new();
    for round in 0..10 {
        for _ in 0..20 {
            let mut changes = Vec::new();
            let clashes = |seats: &BTreeMap<u32, u32>| {
                seats.iter().any(|(a, x)| seats.iter().any(|(b, y)| a != b && x == y))
            };
            while changes.len() < 2 || clashes(&seat_of) {
                let (id, seat) = (random.u32(..6), random.u32(..7));
                let row = |seat: u32| format!("{id}|{seat}|1");
                changes.push(match seat_of.insert(id, seat) {
                    None => people.insert(&row(seat)),
                    Some(old) if seat == 6 => {
                        seat_of.remove(&id);
                        people.delete(&row(old))
                    }
                    Some(old) => people.update(&row(old), &row(seat)),
                });
            }
            capture.commit(changes);
        }
        job.run(capture.commit([rooms.update("1|_", &format!("1|v{round}"))])).succeeds();
        let rows = seat_of.iter().map(|(id, seat)| format!("{id}|{seat}|v{round}"));
        assert_eq!(mysql.rows("SELECT ID, SEAT, N FROM T ORDER BY ID"), rows.collect::<Vec<_>>());
        let document = |(id, seat): (&u32, &u32)| {
            (seat.to_string(), format!(r#"{{"ID":{id},"SEAT":{seat},"ROOM":1,"N":"v{round}"}}"#))
        };
        assert_eq!(search.documents("t"), seat_of.iter().map(document).collect());
    }
}

#[test]
fn a_row_that_moves_between_shards_is_kept() {
    let [open, done] =
        ["S.A", "S.B"].map(|name| OracleTable::new(name, "ID", "ID NUMBER(9); V CHAR(4)"));
    let mut capture = Capture::of(&[&open, &done]);
    capture.commit([open.insert("1|open")]).commit([done.insert("1|done"), open.delete("1|open")]);
    Job::new(&transform("rename", r#"table = "M", keys_disjoint = true"#))
        .print(&capture)
        .prints(&[r#"+I M  ID=1  V="open""#, r#"-D M  ID=1  V="open""#, r#"+I M  ID=1  V="done""#]);
}

#[test]
fn keys_shift_across_the_batches_of_one_transaction() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); SEAT NUMBER(9); PAD VARCHAR2(4000)");
    let row = |id: u32, seat: u32| format!("{id}|{seat}|{}", "x".repeat(4000));
    let mut capture = Capture::of(&[&table]);
    capture.commit((0..3000).map(|id| table.insert(&row(id, id))));
    capture.commit((0..3000).map(|id| table.update(&row(id, id), &row(id, id + 1))));
    let mysql = Mysql::new();
    Job::new(&(by_seat() + &mysql.sink(""))).run(&capture).succeeds();
    assert_eq!(mysql.rows("SELECT COUNT(*), SUM(SEAT = ID + 1) FROM T"), ["3000|3000"]);
}

#[test]
fn a_row_that_passes_through_a_key_across_batches_stops_before_it_deletes_the_holder() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); SEAT NUMBER(9); PAD VARCHAR2(4000)");
    let row = |id: u32, seat: u32| format!("{id}|{seat}|{}", "x".repeat(4000));
    let mut capture = Capture::of(&[&table]);
    capture.commit([table.insert("1|1|holder"), table.insert("2|2|guest")]);
    let filler = (10..4500).map(|id| table.insert(&row(id, id)));
    let (takes, leaves) =
        (table.update("2|2|guest", "2|1|guest"), table.update("2|1|guest", "2|3|guest"));
    capture.commit([takes].into_iter().chain(filler).chain([leaves]));
    let mysql = Mysql::new();
    let job = Job::new(&(by_seat() + &mysql.sink("")));
    job.run(&capture).stops(&["SEAT=3", "gives up a key that it took earlier", "cdc-run resync"]);
}

#[test]
fn a_row_may_pass_across_batches_through_a_key_that_is_known_to_be_free() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); SEAT NUMBER(9); PAD VARCHAR2(4000)");
    let reload = |inserted: &[&str], deleted: &str| {
        let mut capture = Capture::of(&[&table]);
        capture.commit([table.insert("1|1|old")]);
        let filler = (10..4500).map(|id| table.insert(&format!("{id}|{id}|{}", "x".repeat(4000))));
        let changes = inserted.iter().map(|row| table.insert(row)).chain(filler);
        capture.commit(
            [table.delete("1|1|old")].into_iter().chain(changes).chain([table.delete(deleted)]),
        );
        let mysql = Mysql::new();
        (Job::new(&(by_seat() + &mysql.sink(""))).run(&capture), mysql)
    };
    let (outcome, mysql) = reload(&["2|1|guest"], "2|1|guest");
    outcome.succeeds();
    assert_eq!(mysql.rows("SELECT COUNT(*), MIN(SEAT) FROM T"), ["4490|10"]);
    // The second row with this key has overwritten the first.
    reload(&["2|1|new", "3|1|guest"], "3|1|guest")
        .0
        .stops(&["gives up a key that it took earlier"]);
}

#[test]
fn a_swap_that_lacks_a_column_stops() {
    let (table, mut capture) = (seats(), Capture::of(&[&seats()]));
    capture.commit([table.update("1|1|_", "1|2|_"), table.update("2|2|_", "2|1|_")]);
    Job::new(&by_seat()).print(&capture).stops(&["another row has taken", "NOTE"]);
}

#[test]
fn a_delete_that_a_filter_could_not_judge_stops_under_a_new_key() {
    let (table, mut capture) = (seats(), Capture::of(&[&seats()]));
    capture.commit([table.insert("1|7|keep"), table.insert("2|7|junk")]);
    capture.commit([table.delete("2|7|_")]);
    let filter = transform("filter", r#"where = "NOTE = 'keep'""#);
    Job::new(&filter)
        .print(&capture)
        .prints(&[r#"+I T  ID=1  SEAT=7  NOTE="keep""#, "-D T  ID=2  SEAT=7"]);
    Job::new(&(filter + &by_seat())).print(&capture).stops(&["SEAT=7", "whether it held it"]);
}

#[test]
fn event_metadata_is_refused_in_keys_and_conditions() {
    let (table, mut capture) = (seats(), Capture::of(&[&seats()]));
    capture.commit([table.insert("1|7|a")]);
    let stamp = transform("enrich", r#"from_source = { AT = "scn", ORIGIN = "table" }"#);
    let after_stamp = |plugin, config| Job::new(&(stamp.clone() + &transform(plugin, config)));
    after_stamp("filter", r#"where = "AT = '2'""#).print(&capture).refuses(&["AT", "metadata"]);
    after_stamp("extract-id", r#"template = "{ID}{AT}", into = "K""#)
        .print(&capture)
        .refuses(&["AT", "metadata"]);
    after_stamp("extract-id", r#"template = "{ORIGIN}{ID}", into = "K""#)
        .print(&capture)
        .prints(&[r#"+I T  ID=1  SEAT=7  NOTE="a"  AT="2"  ORIGIN="T"  K="T1""#]);
}

#[test]
fn a_row_that_holds_a_deferrable_key_for_a_while_leaves_its_holder_alone() {
    let mut table = seats();
    table.definition["KEY_DEFERRABLE"] = true.into();
    let mut capture = Capture::of(&[&table]);
    capture.commit([table.insert("5|1|new").at(2), table.update("5|1|_", "6|1|_").at(2)]);
    Job::new("").print(&capture).prints(&[r#"+I T  ID=6  SEAT=1  NOTE="new""#]);
}

#[test]
fn a_join_matches_instants_in_any_zone() {
    let at = "AT TIMESTAMP(0) WITH TIME ZONE";
    let left = OracleTable::new("S.T", "ID", &format!("ID NUMBER(9); {at}"));
    let right = OracleTable::new("S.R", "AT", &format!("{at}; N NUMBER(9)"));
    let mut capture = Capture::of(&[&left, &right]);
    capture.commit([right.insert("2024-01-01 00:00:00 +00:00|9")]);
    capture.commit([left.insert("1|2024-01-01 08:00:00 +08:00")]);
    let join = r#"table = "t", with = "r", on = { AT = "AT" }, columns = { N = "N" }"#;
    let printed = Job::new(&transform("enrich", join)).print(&capture).succeeds().stdout;
    assert_eq!(printed.lines().last(), Some(r#"+I T  ID=1  AT="2024-01-01T08:00:00+08:00"  N=9"#));
}
