//! Tests transactions that are spilled to disk and decoded in pieces.

use std::collections::BTreeMap;

use crate::support::{Capture, Job, Mysql, OracleTable, Redo, transform};

/// Pieces are sized by declared column widths, so with this many columns about fifty changes fill
/// one.
const PADDING: usize = 40;

fn wide(columns: &str) -> OracleTable {
    let padding = (0..PADDING).map(|at| format!("; P{at} VARCHAR2(4000)"));
    OracleTable::new("S.T", "ID", &format!("{columns}{}", String::from_iter(padding)))
}

fn padded(row: &str) -> String {
    row.to_owned() + &"|NULL".repeat(PADDING)
}

/// By ROWID, the key and the value.
type Rows = BTreeMap<u32, (u32, u32)>;

/// One statement's changes, each with its undo.
fn statement(
    table: &OracleTable,
    rows: &mut Rows,
    serial: u32,
    random: &mut fastrand::Rng,
) -> Vec<(Redo, Redo)> {
    let show = |(id, value): (u32, u32)| padded(&format!("{id}|{value}"));
    let some = random.choice(rows.clone());
    let edits: Vec<(u32, Option<(u32, u32)>)> = match (random.u8(..40), some) {
        (0, _) => rows.iter().map(|(slot, (id, value))| (*slot, Some((id + 1, *value)))).collect(),
        (1..10, Some((slot, _))) => vec![(slot, None)],
        (10..25, Some((slot, (id, _)))) => vec![(slot, Some((id, serial)))],
        _ => {
            let free = (random.u32(..200)..).find(|id| rows.values().all(|(taken, _)| taken != id));
            vec![(serial, Some((free.unwrap(), serial)))]
        }
    };
    let redo = |(slot, after): (u32, Option<(u32, u32)>)| {
        let before = rows.remove(&slot).map(show);
        rows.extend(after.map(|row| (slot, row)));
        let (change, undo) = match (before, after.map(show)) {
            (Some(before), Some(after)) => {
                (table.update(&before, &after), table.update(&after, &before))
            }
            (Some(before), None) => (table.delete(&before), table.insert(&before)),
            (None, after) => (table.insert(after.as_ref().unwrap()), table.delete(&after.unwrap())),
        };
        (change.at(slot), undo.at(slot).undoing())
    };
    edits.into_iter().map(redo).collect()
}

#[test]
fn keys_may_move_and_spilled_changes_be_undone_anywhere_in_a_large_transaction() {
    let table = wide("ID NUMBER(9); V NUMBER(9)");
    let (mut random, mut rows, mut capture) =
        (fastrand::Rng::with_seed(3), Rows::new(), Capture::of(&[&table]));
    let (mysql, mut serials) = (Mysql::new(), 1..);
    let job = Job::new(&(transform("rename", r#"keep = ["ID", "V"]"#) + &mysql.sink("")));
    for _ in 0..3 {
        let mut redo = Vec::new();
        for is_undone in [false, true, false] {
            let before = rows.clone();
            let run = |serial| statement(&table, &mut rows, serial, &mut random);
            let (changes, undos): (Vec<_>, Vec<_>) =
                serials.by_ref().take(200).flat_map(run).unzip();
            redo.extend(changes);
            if is_undone {
                redo.extend(undos.into_iter().rev());
                rows = before;
            }
        }
        job.run(capture.commit(redo)).succeeds();
        let expected: BTreeMap<u32, u32> = rows.values().copied().collect();
        let expected: Vec<String> =
            expected.iter().map(|(id, value)| format!("{id}|{value}")).collect();
        assert_eq!(mysql.rows("SELECT * FROM T ORDER BY ID"), expected);
    }
}

#[test]
fn a_replay_puts_a_lob_together_from_distant_parts_of_a_transaction() {
    let table = wide("ID NUMBER(9); BODY CLOB");
    let select = r#"select "BODY" into loc_c from "S"."T" where "ID" = '0' for update;"#;
    let inserts = (0..200).map(|id| table.insert(&padded(&format!("{id}|a"))).at(id));
    let append = table.redo(10, "buf_c := 'b'; dbms_lob.write(loc_c, 1, 2, buf_c);");
    let mut redo: Vec<Redo> = inserts.chain([append]).collect();
    redo.insert(1, table.redo(9, select));
    let printed = Job::new("").print(Capture::of(&[&table]).commit(redo)).succeeds().stdout;
    assert!(printed.starts_with(r#"+I T  ID=0  BODY="ab" "#), "{printed}");
    assert_eq!(printed.lines().count(), 200);
}

#[test]
fn moved_rows_keep_the_columns_that_the_redo_lacks_and_a_renewed_definition_parts_nothing() {
    for is_logged in [true, false] {
        let (table, mysql) = (wide("ID NUMBER(9); V NUMBER(9)"), Mysql::new());
        let mut capture = Capture::of(&[&table]);
        let job = mysql.job();
        job.run(capture.commit((0..300).map(|id| table.insert(&padded(&format!("{id}|{id}"))))))
            .succeeds();
        let xid = capture.begin();
        for id in 0..300 {
            let rest =
                if is_logged { padded(&id.to_string()) } else { ["_"; PADDING + 1].join("|") };
            capture.add(
                &xid,
                table.update(&format!("{id}|{rest}"), &format!("{}|{rest}", id + 1)).at(id),
            );
            if id == 150 {
                capture.define(&table);
            }
        }
        job.run(capture.end(&xid, true)).succeeds();
        assert_eq!(mysql.rows("SELECT COUNT(*), SUM(V = ID - 1) FROM T"), ["300|300"]);
    }
}
