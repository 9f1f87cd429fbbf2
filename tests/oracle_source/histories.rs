//! Plays seeded random histories on the double, with faults and SIGKILLs. MySQL must end up with
//! the source's rows. `CDC_TEST_HISTORIES` says how many, and `CDC_TEST_SEED` which is the first.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use oracle_double::{Archive, Call, Database, Fault, Flavor};

use crate::support::{Mysql, Oracle, setting, transform};

const TABLES: [(&str, &str); 5] = [
    ("ITEMS", "ID NUMBER(9) PRIMARY KEY, V NUMBER(9), NAME VARCHAR2(20)"),
    (
        "PAIRS",
        "ID NUMBER(9), V NUMBER(9), NOTE VARCHAR2(4000), REGION VARCHAR2(9), PRIMARY KEY (REGION, ID)",
    ),
    ("VISITS", "ID NUMBER(9), V NUMBER(9)"),
    ("DOCS", "ID NUMBER(9) PRIMARY KEY, V NUMBER(9), BODY CLOB"),
    ("OTHER", "ID NUMBER(9), V NUMBER(9)"),
];
const JOIN: &str = r#"table = "pairs", with = "docs", on = { V = "ID" }, columns = { BODY = "BODY" }, into = "JOINED""#;
const SESSIONS: u32 = 4;
const STEPS: usize = 800;
const KILLS: usize = 3;
/// A run that cannot make its first connection ends at once, so its first calls get no fault.
const FAULT_FREE_CALLS: usize = 6;
/// The source gives up after eight failed passes in a row, and a hidden log fails some too.
const MAX_ERRORS_IN_A_ROW: usize = 3;

struct History {
    random: Rng,
    threads: usize,
    tables: Vec<String>,
    steps: usize,
    /// The number of calls since the run began.
    calls: usize,
    /// A log that the control file does not show yet: its thread, sequence, and for how many calls.
    hidden: Option<(usize, u64, usize)>,
    /// The mining errors since a pass last began and ended with nothing in its way.
    errors_in_a_row: usize,
    is_pass_disturbed: bool,
}

impl History {
    fn on_call(&mut self, database: &mut Database, call: &Call) -> Option<Fault> {
        self.calls += 1;
        if let Some((thread, sequence, _)) =
            self.hidden.take_if(|(.., until)| self.calls % 25 == *until)
        {
            database.set_archive(thread, sequence, Archive::Available);
        }
        // Most of the work falls between passes, or the start and the copy would use it all up.
        let begins_pass =
            call.sql.contains("CURRENT_SCN, TO_CHAR(SYSTIMESTAMP") && call.fetches == 0;
        let burst = match self.random.u16(..400) {
            _ if begins_pass => self.random.usize(..12),
            0 => 25,
            1..60 => 1,
            _ => 0,
        };
        (0..burst.min(STEPS.saturating_sub(self.steps))).for_each(|_| self.step(database));
        let is_mining = call.sql.contains("V$LOGMNR_CONTENTS WHERE (");
        if begins_pass && !std::mem::take(&mut self.is_pass_disturbed) {
            self.errors_in_a_row = 0;
        }
        let fault = match self.random.u16(..1000) {
            _ if self.calls <= FAULT_FREE_CALLS => None,
            0..6 => Some(Fault::Drop),
            _ if is_mining && self.errors_in_a_row >= MAX_ERRORS_IN_A_ROW => None,
            6 if self.random.u8(..3) == 0 => Some(Fault::Hang),
            10..60 if is_mining => Some(Fault::Error(self.pick(&[310, 1368, 4036, 1291]))),
            10..60 if call.sql.contains(" C0") && call.sql.contains("AS OF") => {
                Some(Fault::Error(1555))
            }
            _ => None,
        };
        self.errors_in_a_row += usize::from(is_mining && fault.is_some());
        self.is_pass_disturbed |= fault.is_some() || self.hidden.is_some();
        fault
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn step(&mut self, database: &mut Database) {
        self.steps += 1;
        (database.holds_redo_back, database.shares_scns) =
            (self.random.bool(), self.random.u8(..4) == 0);
        database.writes_late = self.random.u8(..3) == 0;
        let (session, thread) = (self.random.u32(..SESSIONS), self.random.usize(..self.threads));
        let statement = match self.random.u16(..1000) {
            0..40 => {
                database.switch_log(thread);
                return;
            }
            40..50 => return self.lose_track_of_a_log(database, thread),
            50..80 => return database.archive_logs(),
            80..100 => return database.write_log_buffers(),
            100..106 => return database.undo_from = database.scn,
            106..108 if self.calls > FAULT_FREE_CALLS => return database.crash_and_restart(),
            110..120 if database.flavor == Flavor::Root => {
                return database.commit_in_another_pdb("ITEMS");
            }
            120..150 => return self.ddl(database),
            150..330 => "COMMIT".into(),
            330..350 => "ROLLBACK".into(),
            350..390 => "SAVEPOINT S".into(),
            390..430 => "ROLLBACK TO S".into(),
            _ => self.dml(database),
        };
        // A statement that would wait for a lock or break a key does nothing.
        drop(database.run(session, &statement));
    }

    /// Switches through all the online logs, and then makes the oldest one hard to find for a
    /// while.
    fn lose_track_of_a_log(&mut self, database: &mut Database, thread: usize) {
        let sequence = database.switch_log(thread);
        (0..2).for_each(|_| _ = database.switch_log(thread));
        if self.random.bool() {
            database.set_archive(thread, sequence, Archive::FirstCopyLost);
        } else if self.hidden.is_none() {
            database.set_archive(thread, sequence, Archive::Unlisted);
            self.hidden = Some((thread, sequence, (self.calls - self.calls.min(1)) % 25));
        }
    }

    fn dml(&mut self, database: &Database) -> String {
        let table = self.pick(&self.tables.clone());
        let (id, value) = (self.random.u8(..12), self.random.u8(..3));
        let some = if self.random.bool() { " AND ROWNUM = 1" } else { "" };
        let mut text = || match self.random.u8(..5) {
            0 => "NULL".into(),
            1 => format!("RPAD('{}', {}, 'é€')", self.steps, self.random.u16(900..1500)),
            _ => format!("'it''s {}'", self.steps),
        };
        let text = text();
        match (self.random.u8(..20), &*table) {
            (0..8, _) => {
                let value = |name: &String| match &**name {
                    "ID" => id.to_string(),
                    "NOTE" | "BODY" => text.clone(),
                    "REGION" => ["'a'", "'B'", "'a '"][usize::from(value)].into(),
                    _ => value.to_string(),
                };
                let values: Vec<String> = database.columns(&table).iter().map(value).collect();
                format!("INSERT INTO {table} VALUES ({})", values.join(", "))
            }
            (8..10, _) => format!("DELETE FROM {table} WHERE ID = {id}{some}"),
            (10, _) => format!("UPDATE {table} SET ID = ID {} 1", self.pick(&['+', '-'])),
            (11, _) => format!("UPDATE {table} SET ID = {} WHERE ID = {id}", self.random.u8(..12)),
            (12..14, "DOCS") => format!("UPDATE DOCS SET BODY = {text} WHERE ID = {id}"),
            (14..16, "DOCS") => {
                format!("UPDATE DOCS SET BODY = BODY || '+{value}' WHERE V = {value}{some}")
            }
            (12..16, "PAIRS") => format!("UPDATE PAIRS SET NOTE = {text} WHERE V = {value}{some}"),
            _ => format!("UPDATE {table} SET V = {value} WHERE ID = {id}{some}"),
        }
    }

    fn ddl(&mut self, database: &mut Database) {
        let (table, name) =
            (self.pick(&["ITEMS", "VISITS", "DOCS", "OTHER"]), format!("X{}", self.steps));
        let extra = database.columns(table).into_iter().find(|column| column.starts_with('X'));
        let statement = match (self.random.u8(..8), extra) {
            (5, None) => format!("ALTER TABLE {table} ADD (X NUMBER(5))"),
            (0, _) => format!("TRUNCATE TABLE {table}"),
            (1, _) if self.tables.len() < 7 => {
                let key = self.pick(&["", " PRIMARY KEY"]);
                return self.create(database, &name, &format!("ID NUMBER(9){key}, V NUMBER(9)"));
            }
            (2, Some(extra)) => format!("ALTER TABLE {table} DROP COLUMN {extra}"),
            (3, Some(extra)) => format!("ALTER TABLE {table} SET UNUSED ({extra})"),
            (4, Some(extra)) => format!("ALTER TABLE {table} RENAME COLUMN {extra} TO {name}"),
            _ => format!(
                "ALTER TABLE {table} ADD ({name} {})",
                self.pick(&[
                    "NUMBER(5)",
                    "VARCHAR2(9)",
                    "NUMBER(5) DEFAULT 7",
                    "VARCHAR2(9) DEFAULT '7' NOT NULL"
                ])
            ),
        };
        if self.random.bool() {
            commit_all(database);
        }
        drop(database.run(SESSIONS, &statement));
    }

    fn create(&mut self, database: &mut Database, table: &str, columns: &str) {
        database.run(SESSIONS, &format!("CREATE TABLE {table} ({columns})")).unwrap();
        database
            .run(SESSIONS, &format!("ALTER TABLE {table} ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS"))
            .unwrap();
        self.tables.push(table.into());
    }
}

fn commit_all(database: &mut Database) {
    (0..SESSIONS).for_each(|session| database.run(session, "COMMIT").unwrap());
}

/// The pipeline's transforms.
#[derive(Clone, Copy, Default)]
struct Version {
    /// The column of `PAIRS` that is joined to `DOCS`, if any is.
    join_column: Option<&'static str>,
    /// Is added to `V` in the keyless `VISITS`.
    offset: u8,
    /// The value of `V` that `ITEMS` leaves out, if any.
    excluded: Option<u8>,
}

impl Version {
    fn random(random: &mut Rng) -> Self {
        let join_column = random.choice([None, Some("V"), Some("ID")]).unwrap();
        Self {
            join_column,
            offset: random.u8(..2),
            excluded: random.bool().then(|| random.u8(..3)),
        }
    }

    fn transforms(self) -> String {
        let on = |tables: &str, plugin, config: String| {
            format!("{}tables = [{tables}]\n", transform(plugin, &config))
        };
        let sections = [
            self.join_column
                .map(|column| transform("enrich", &JOIN.replace("V =", &format!("{column} =")))),
            (self.offset > 0).then(|| {
                on(
                    "\"visits\"",
                    "compute",
                    format!("columns.V = \"CAST(V + {} AS INT)\"", self.offset),
                )
            }),
            self.excluded
                .map(|value| on("\"items\"", "filter", format!("where = \"V <> {value}\""))),
        ];
        format!("# transforms\n{}[[sink]]", sections.into_iter().flatten().collect::<String>())
    }
}

/// With `edits`, the transforms are edited in each run, and between some.
fn play(seed: u64, edits: bool) {
    let mut random = Rng::with_seed(seed);
    let flavor = [Flavor::NonCdb, Flavor::Root, Flavor::Pdb, Flavor::Release11][seed as usize % 4];
    let threads = random.usize(1..=2);
    let (oracle, mysql) = (Oracle::double(flavor, threads as u64), Mysql::new());
    let mut history = History {
        random: random.fork(),
        threads,
        tables: Vec::new(),
        steps: 0,
        calls: 0,
        hidden: None,
        errors_in_a_row: 0,
        is_pass_disturbed: false,
    };
    oracle.database().mines_in_log_order = random.bool();
    TABLES
        .iter()
        .for_each(|(table, columns)| history.create(&mut oracle.database(), table, columns));
    (0..STEPS / 6).for_each(|_| history.step(&mut oracle.database()));

    let mut version =
        Version { join_column: seed.is_multiple_of(3).then_some("V"), ..Version::default() };
    let keys = format!(
        "timeout = \"2s\"
chunk_rows = {}
{}",
        random.u8(1..6),
        mysql.sink("").replace("[[sink]]", &version.transforms())
    );
    let (job, history) = (oracle.job(&["*", "!other"], &keys), Arc::new(Mutex::new(history)));
    let hooked = history.clone();
    oracle.on_call(move |database, call| hooked.lock().unwrap().on_call(database, call));
    for kill in 0..=KILLS {
        let calls = if random.bool() { random.usize(60..250) } else { random.usize(250..700) };
        let mut edit = |random: &mut Rng| {
            let earlier = std::mem::replace(&mut version, Version::random(random));
            job.edit(&earlier.transforms(), &version.transforms());
        };
        if edits && random.bool() {
            edit(&mut random);
        }
        let mut run = job.spawn(&[]);
        if edits {
            let calls = random.usize(60..calls + 1);
            run.until("an edit is due", |_| history.lock().unwrap().calls >= calls);
            edit(&mut random);
        }
        let calls = if edits { calls * 2 } else { calls };
        run.until(&format!("the history {seed} has gone on"), |_| {
            let history = history.lock().unwrap();
            history.calls >= calls && (kill < KILLS || history.steps >= STEPS)
        });
        drop(run);
        history.lock().unwrap().calls = 0;
    }

    oracle.on_call(|_, _| None);
    let (history, mut database) = (history.lock().unwrap(), oracle.database());
    history
        .hidden
        .map(|(thread, sequence, _)| database.set_archive(thread, sequence, Archive::Available));
    commit_all(&mut database);
    database.write_log_buffers();
    drop(database);
    let outcome = job.once();
    assert_eq!(outcome.status, Some(0), "history {seed}: {}", outcome.stderr);
    for table in history.tables.iter().filter(|table| *table != "OTHER") {
        let columns = oracle.database().columns(table);
        let offset = if table == "VISITS" { version.offset } else { 0 };
        let value =
            |name: &String| if name == "V" { format!("V - {offset}") } else { name.clone() };
        let values: Vec<String> = columns.iter().map(value).collect();
        let mut rows = mysql.rows(&format!("SELECT {} FROM {table}", values.join(", ")));
        rows.sort();
        let mut expected =
            oracle.database().rows(table, &Vec::from_iter(columns.iter().map(String::as_str)));
        if let Some(excluded) = version.excluded.filter(|_| table == "ITEMS") {
            expected.retain(|row| row.split('|').nth(1) != Some(&excluded.to_string()));
        }
        assert_eq!(rows, expected, "history {seed}: {table} has other rows");
    }
    if let Some(column) = version.join_column {
        let expected = &format!(
            "SELECT P.*, D.BODY FROM PAIRS P LEFT JOIN DOCS D ON D.ID = P.{column} ORDER BY REGION, P.ID"
        );
        let joined = mysql.rows("SELECT * FROM JOINED ORDER BY REGION, ID");
        assert_eq!(joined, mysql.rows(expected), "history {seed}: the join has other rows");
    }
}

#[test]
fn after_faults_and_kills_the_targets_hold_the_sources_rows() {
    play_all(16, false);
}

#[test]
fn after_edits_too_the_targets_hold_what_the_pipeline_gives() {
    play_all(8, true);
}

fn play_all(count: u64, edits: bool) {
    let first = setting("CDC_TEST_SEED", 0);
    let seeds = Mutex::new(first..first + setting("CDC_TEST_HISTORIES", count));
    let failed = Mutex::new(Vec::new());
    let work = || {
        for seed in std::iter::from_fn(|| seeds.lock().unwrap().next()) {
            let outcome = std::panic::catch_unwind(|| play(seed, edits));
            failed.lock().unwrap().extend(outcome.is_err().then_some(seed));
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "these seeds failed");
}
