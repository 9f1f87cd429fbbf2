//! Runs a query in SQLite, over fresh copies of the views and tables that it names.
//!
//! SQLite lacks Oracle's types, so a value of one is text behind a tag. Values with different tags
//! are never equal, which shows up a bind of the wrong type.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bigdecimal::BigDecimal;
use rusqlite::config::DbConfig;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, params_from_iter};

use super::database::{PDB, SCHEMA};
use super::logminer::{CONTENTS, row_id};
use super::render::DEFAULT_FORMAT;
use super::session::Session;
use super::table::ColumnType;
use super::views::{self, IntoValue};
use super::{Database, Flavor, USER};
use crate::tokens::unquote;
use crate::wire::{Cell, Error, Kind, error};

/// The server's clock stands still, two hours east of UTC.
pub const TIME: &str = " 2026-03-02 10:00:00";
const TAG: char = '\u{1}';
/// Names in Oracle, and keywords in SQLite.
const KEYWORDS: [&str; 3] = ["ROLLBACK", "DEFERRABLE", "TEMPORARY"];

type Binds = BTreeMap<String, Cell>;

pub fn tagged(tag: char, text: &str) -> String {
    format!("{TAG}{tag}{text}")
}

fn untagged(text: &str) -> (char, &str) {
    text.strip_prefix(TAG).map_or((' ', text), |rest| (rest.as_bytes()[0].into(), &rest[1..]))
}

pub fn run(
    session: &Session,
    database: &Database,
    tokens: &[&str],
    binds: &Binds,
) -> Result<(Vec<Kind>, VecDeque<Vec<Cell>>), Error> {
    let sqlite = Connection::open_in_memory().unwrap();
    // Otherwise SQLite would treat an unknown quoted name as a string.
    sqlite.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false).unwrap();
    add_functions(&sqlite, session, database);
    sqlite.execute_batch("BEGIN").unwrap();
    let sql = translate(&sqlite, session, database, tokens, binds)?;
    let answer = || {
        let mut statement = sqlite.prepare(&sql)?;
        for (name, cell) in binds {
            if let Some(index) = statement.parameter_index(name)? {
                statement.raw_bind_parameter(index, bound(cell))?;
            }
        }
        let count = statement.column_count();
        let cells =
            |row: &rusqlite::Row| (0..count).map(|index| row.get_ref(index).map(cell)).collect();
        let rows: VecDeque<Vec<Cell>> =
            statement.raw_query().mapped(cells).collect::<Result<_, _>>()?;
        let kind = |index: usize| {
            let kinds = rows
                .iter()
                .map(|row| if let Cell::Value(kind, _) = row[index] { Some(kind) } else { None });
            kinds.flatten().next().unwrap_or(Kind::Text)
        };
        Ok(((0..count).map(kind).collect(), rows))
    };
    answer().map_err(|fault: rusqlite::Error| match fault.to_string() {
        text if text.contains("no such table") => error(942, "table or view does not exist"),
        text if text.contains("no such column") => error(904, text),
        text if text.contains("USERENV") => error(2003, text),
        text => error(900, text),
    })
}

fn translate(
    sqlite: &Connection,
    session: &Session,
    database: &Database,
    tokens: &[&str],
    binds: &Binds,
) -> Result<String, Error> {
    let (mut words, mut loaded, mut rest) = (Vec::<String>::new(), BTreeSet::new(), tokens);
    while let Some(first) = rest.first() {
        let (word, length) = match rest {
            [schema, ".", table, more @ ..] if schema.starts_with('"') => {
                let as_of =
                    if let ["AS", "OF", "SCN", scn, ..] = more { Some(&binds[*scn]) } else { None };
                load_table(sqlite, session, database, (&unquote(schema), &unquote(table)), as_of)?;
                check_no_long_in_subquery(database, &unquote(table), tokens)?;
                ("USER_TABLE".into(), if as_of.is_some() { 7 } else { 3 })
            }
            ["WHERE", "ROWNUM", "<=", count] => (format!("LIMIT {count}"), 4),
            // An object's XML is its text within the tag (Oracle's SQL Reference 12.2, XMLFOREST).
            [
                "XMLSERIALIZE",
                "(",
                "CONTENT",
                "XMLFOREST",
                "(",
                "T",
                ".",
                column,
                "AS",
                tag,
                ")",
                "AS",
                "CLOB",
                ")",
                ..,
            ] => {
                let (clob, tag) = (tagged('C', ""), unquote(tag));
                (format!("('{clob}<{tag}>' || T.{column} || '</{tag}>')"), 14)
            }
            ["DBMS_LOB", ".", "GETLENGTH", ..] => ("GETLENGTH".into(), 3),
            ["LIMIT", ..] => return Err(error(933, "SQL command not properly ended")),
            ["USER", ..] => (format!("'{USER}'"), 1),
            ["DBTIMEZONE", ..] => ("'+00:00'".into(), 1),
            ["SYSDATE" | "SYSTIMESTAMP", ..] => (format!("'{}'", tagged('D', TIME)), 1),
            ["IN", "(", list @ ..]
                if list.iter().take_while(|token| **token != ")").count() > 2000 =>
            {
                return Err(error(1795, "maximum number of expressions in a list is 1000"));
            }
            _ if first.ends_with('#') || KEYWORDS.contains(first) => (format!("\"{first}\""), 1),
            _ => ((*first).into(), 1),
        };
        if !database.denied.contains(*first) && loaded.insert(*first) {
            load_view(sqlite, session, database, first)?;
        }
        words.push(word);
        rest = &rest[length..];
    }
    Ok(words.join(" "))
}

/// Oracle's SQL Reference bars a LONG from the select list of a subquery.
fn check_no_long_in_subquery(
    database: &Database,
    table: &str,
    tokens: &[&str],
) -> Result<(), Error> {
    let inner = tokens
        .windows(2)
        .position(|pair| pair == ["(", "SELECT"])
        .map_or(&[][..], |at| &tokens[at..]);
    let mut longs =
        database.table(table).unwrap().visible().filter(|column| column.data_type == "LONG");
    match longs.any(|column| inner.iter().any(|token| unquote(token) == column.name)) {
        true => Err(error(997, "illegal use of LONG datatype")),
        false => Ok(()),
    }
}

/// Creates a table, and returns a function that inserts a row.
fn create<'s>(
    sqlite: &'s Connection,
    name: &str,
    columns: &[String],
) -> impl FnMut(Vec<Value>) + use<'s> {
    sqlite.execute_batch(&format!("CREATE TABLE {name} ({})", columns.join(", "))).unwrap();
    let places = vec!["?"; columns.len()].join(", ");
    let (mut insert, count) =
        (sqlite.prepare(&format!("INSERT INTO {name} VALUES ({places})")).unwrap(), columns.len());
    move |row| _ = insert.execute(params_from_iter(&row[..count])).unwrap()
}

fn load_view(
    sqlite: &Connection,
    session: &Session,
    database: &Database,
    name: &str,
) -> Result<(), Error> {
    let create = |columns: &str| {
        create(
            sqlite,
            name,
            &Vec::from_iter(columns.split(", ").map(|column| format!("\"{column}\""))),
        )
    };
    let in_root = database.flavor == Flavor::Root && !session.in_pdb;
    let view = match name {
        "V$LOGMNR_CONTENTS" => {
            let is_old = database.flavor == Flavor::Release11;
            let add =
                create(if is_old { CONTENTS.trim_end_matches(", SRC_CON_NAME") } else { CONTENTS });
            return session.logminer.contents(database, session.has_formats(), session.in_pdb, add);
        }
        "V$LOGMNR_LOGS" => Some(("LOW_SCN, STATUS", session.logminer.logs(database))),
        _ => views::dynamic(database, name).or_else(|| views::catalog(database, name, in_root)),
    };
    view.into_iter().for_each(|(columns, rows)| rows.into_iter().for_each(create(columns)));
    Ok(())
}

fn load_table(
    sqlite: &Connection,
    session: &Session,
    database: &Database,
    (schema, name): (&str, &str),
    as_of: Option<&Cell>,
) -> Result<(), Error> {
    let is_seen = schema == SCHEMA
        && !database.denied.contains(name)
        && (session.in_pdb || database.flavor != Flavor::Root);
    let table = database
        .table(name)
        .filter(|_| is_seen)
        .ok_or(error(942, "table or view does not exist"))?;
    let scn = match as_of.map(bound) {
        Some(_) if database.denied.contains("FLASHBACK") => {
            return Err(error(1031, "insufficient privileges"));
        }
        Some(Value::Integer(scn)) => scn as u64,
        _ => database.scn,
    };
    for (is_refused, code, text) in [
        (scn > database.scn, 8181, "specified number is not a valid system change number"),
        (scn < table.altered_at, 1466, "unable to read data - table definition has changed"),
        (scn < database.undo_from, 1555, "snapshot too old"),
    ] {
        if is_refused {
            return Err(error(code, text));
        }
    }
    let columns = table.visible().map(|column| format!("\"{}\" COLLATE ORACLE", column.name));
    let columns: Vec<String> = columns.chain(["ROWID".into()]).collect();
    let mut add = create(sqlite, "USER_TABLE", &columns);
    // Rows are added in reverse, so that only an ORDER BY returns them in order.
    for (id, row) in table.as_of(scn).iter().rev() {
        let value = |column: &super::table::Column| {
            let text = row.get(&column.id)?;
            Some(tag_of(column.kind()).map_or_else(|| text.clone(), |tag| tagged(tag, text)))
        };
        let values = table.visible().map(|column| value(column).into_value());
        add(values.chain([tagged('I', &row_id(*id)).into_value()]).collect());
    }
    Ok(())
}

fn tag_of(kind: ColumnType) -> Option<char> {
    Some(match kind {
        ColumnType::Text | ColumnType::Other => return None,
        ColumnType::Number => 'N',
        ColumnType::NationalText => 'U',
        ColumnType::Raw => 'R',
        ColumnType::Clob => 'C',
        ColumnType::Blob => 'B',
        ColumnType::Date => 'D',
        ColumnType::Timestamp => 'T',
        ColumnType::ZonedTimestamp => 'Z',
        ColumnType::LocalTimestamp => 'L',
        ColumnType::Float | ColumnType::YearToMonth | ColumnType::DayToSecond => 'X',
    })
}

fn bound(cell: &Cell) -> Value {
    let Cell::Value(kind, bytes) = cell else { return Value::Null };
    let text = str::from_utf8(bytes).unwrap();
    match kind {
        Kind::Number => text.parse::<u64>().unwrap().into_value(),
        Kind::NationalText => tagged('U', text).into_value(),
        _ => text.into_value(),
    }
}

fn cell(value: ValueRef) -> Cell {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(number) => Cell::Value(Kind::Number, number.to_string().into()),
        ValueRef::Real(number) => Cell::Value(Kind::Number, (number as u64).to_string().into()),
        ValueRef::Blob(bytes) => Cell::Value(Kind::Text, bytes.into()),
        ValueRef::Text(bytes) => match untagged(str::from_utf8(bytes).unwrap()) {
            (' ', text) => Cell::Value(Kind::Text, text.into()),
            ('N', text) => Cell::Value(Kind::Number, text.into()),
            ('U', text) => Cell::Value(Kind::NationalText, text.into()),
            ('C', text) => Cell::Value(Kind::Clob, text.into()),
            ('R', text) => Cell::Value(Kind::Raw, hex::decode(text).unwrap()),
            ('B', text) => Cell::Value(Kind::Blob, hex::decode(text).unwrap()),
            _ => panic!("the double gives times and floats only through TO_CHAR"),
        },
    }
}

fn compare(one: &str, other: &str) -> Ordering {
    match (untagged(one), untagged(other)) {
        (('N', one), ('N', other)) => {
            one.parse::<BigDecimal>().unwrap().cmp(&other.parse().unwrap())
        }
        _ => one.cmp(other),
    }
}

fn add_functions(sqlite: &Connection, session: &Session, database: &Database) {
    let flavor = database.flavor;
    type Function = Box<dyn Fn((char, &str), &str) -> Option<Value> + Send>;
    sqlite.create_collation("ORACLE", compare).unwrap();
    let add = |name: &'static str, function: Function| {
        let call = move |context: &mut Context| {
            let Some(first) = context.get::<Option<String>>(0)? else { return Ok(Value::Null) };
            let second: String = if context.len() > 1 { context.get(1)? } else { String::new() };
            function(untagged(&first), &second)
                .ok_or(rusqlite::Error::UserFunctionError(format!("{name}({first}) fails").into()))
        };
        sqlite.create_scalar_function(name, -1, FunctionFlags::SQLITE_UTF8, call).unwrap();
    };
    let (has_formats, in_pdb) = (session.has_formats(), session.in_pdb);
    add(
        "TO_CHAR",
        Box::new(move |(tag, text), format| match (tag, format) {
            (_, "TZH:TZM") => Some("+02:00".into_value()),
            ('D', "YYYY-MM-DD HH24:MI:SS") => Some(text.trim().into_value()),
            ('D' | 'T' | 'Z' | 'L', "") if !has_formats => Some(DEFAULT_FORMAT.into_value()),
            ('L', "") => Some(text.trim_end_matches(" +00:00").into_value()),
            ('D' | 'T' | 'Z' | 'X', "") => Some(text.into_value()),
            _ => None,
        }),
    );
    for (name, tag) in [("TO_DATE", 'D'), ("TO_TIMESTAMP", 'T'), ("TO_TIMESTAMP_TZ", 'L')] {
        add(
            name,
            Box::new(move |(_, text), _| {
                has_formats.then(|| tagged(tag, &format!("{:>1}{text}", "")).into_value())
            }),
        );
    }
    add(
        "TO_NUMBER",
        Box::new(|(_, text), _| {
            text.parse::<BigDecimal>().ok().map(|_| tagged('N', text).into_value())
        }),
    );
    add("CHARTOROWID", Box::new(|(_, text), _| Some(tagged('I', text).into_value())));
    // Any other character set is taken to have two bytes for what is not ASCII.
    let is_utf8 = !database.settings.contains_key("NLS_CHARACTERSET");
    let width = move |letter: char| letter.len_utf8().min(if is_utf8 { 4 } else { 2 }) as u64;
    add(
        "LENGTHB",
        Box::new(move |(_, text), _| Some(text.chars().map(width).sum::<u64>().into_value())),
    );
    add("HEXTORAW", Box::new(|(_, text), _| Some(tagged('R', &text.to_lowercase()).into_value())));
    add(
        "RAWTOHEX",
        Box::new(|(tag, text), _| (tag == 'R').then(|| text.to_uppercase().into_value())),
    );
    add(
        "GETLENGTH",
        Box::new(|(tag, text), _| {
            Some((text.chars().count() as u64 / (1 + u64::from(tag == 'B'))).into_value())
        }),
    );
    add(
        "SYS_CONTEXT",
        Box::new(move |_, name| {
            let (id, container) = match flavor {
                Flavor::Release11 => return None,
                Flavor::NonCdb => ("0", "DOUBLE"),
                _ if in_pdb => ("3", PDB),
                _ => ("1", "CDB$ROOT"),
            };
            let values = [
                ("CON_ID", id),
                ("CON_NAME", container),
                ("CON_DBID", if in_pdb { "815" } else { "4711" }),
            ];
            values.into_iter().find(|(key, _)| *key == name).map(|(_, value)| value.into_value())
        }),
    );
}
