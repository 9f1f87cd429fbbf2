//! Reads a CSV file as a table.

use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{
    Column, Context, Decimal, Moment, Result, Shape, TableName, Type, Value, anyhow, bail, ensure,
};

use crate::Config;

/// A line's number, and its fields in the order of the table's columns.
pub type Record = (u64, Vec<String>);

/// The table has only the columns that the config names.
pub fn read(bytes: &[u8], config: &Config) -> Result<(Shape, Vec<Record>)> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8; save it as \"CSV UTF-8\"")?;
    let delimiter = config.delimiter.unwrap_or_else(|| usual_delimiter(text, config));
    ensure!(delimiter.is_ascii(), "`delimiter` must be an ASCII character");
    check_quotes(text, delimiter)?;
    let mut options = csv::ReaderBuilder::new();
    options.delimiter(delimiter as u8).trim(csv::Trim::All).flexible(true);
    let mut reader = options.from_reader(text.as_bytes());

    let header = reader.headers()?.clone();
    ensure!(!header.is_empty(), "it is empty; its first line must name the columns");
    let name = TableName::new("", config.with.as_deref().unwrap_or_default());
    let all = header.iter().map(|name| Column::new(name, Type::Text)).collect();
    let (all, mut file) =
        (Shape::new(name.clone(), Vec::new(), all), Shape::new(name, Vec::new(), Vec::new()));
    let mut places = Vec::new();
    for name in config.on.values().chain(config.columns.values()).chain(config.types.keys()) {
        let column = all.column(name).map_err(|error| match header.len() {
            1 => anyhow!("{error:#} (if {delimiter:?} does not part its fields, set `delimiter`)"),
            _ => anyhow!("{error:#}"),
        })?;
        let found: Vec<usize> = (0..header.len()).filter(|at| header[*at] == column.name).collect();
        ensure!(found.len() == 1, "it has two columns named {}", column.name);
        if file.exact(&column.name).is_none() {
            file.columns.push(column.clone());
            places.extend(found);
        }
    }
    for (name, kind) in &config.types {
        file.set_column(Column::new(name, *kind))?;
    }

    let mut records = Vec::new();
    for record in reader.records() {
        let record = record?;
        let line = line_of(&record, text);
        if record.iter().all(str::is_empty) {
            continue;
        }
        let (own, wanted) = (record.len(), header.len());
        ensure!(own == wanted, "line {line} has {own} fields, and the first has {wanted}");
        records.push((line, places.iter().map(|at| record[*at].to_owned()).collect()));
    }
    Ok((file, records))
}

/// The first that spreadsheets write under which the first line has a column of `on`.
fn usual_delimiter(text: &str, config: &Config) -> char {
    let header = text.trim_start_matches('\u{feff}').trim_start().split(['\r', '\n']).next();
    let is_sought = |field: &str| {
        config.on.values().any(|name| same_but_for_case(field.trim().trim_matches('"'), name))
    };
    let fits = |delimiter: &char| header.unwrap_or_default().split(*delimiter).any(is_sought);
    [',', ';', '\t'].into_iter().find(fits).unwrap_or(',')
}

/// The reader refuses no quote: it would keep a stray one as text, or take later lines for one field.
fn check_quotes(text: &str, delimiter: char) -> Result<()> {
    enum At {
        Start,
        Blanks,
        Plain,
        Quoted(u64),
        Quote(u64),
        Closed,
    }
    const REMEDY: &str = "put the whole field in quotes, and write \"\" for a quote within it";
    let (mut at, mut line) = (At::Start, 1);
    for own in text.trim_start_matches('\u{feff}').chars() {
        at = match (at, own) {
            (At::Quoted(began), '"') => At::Quote(began),
            (At::Quoted(began), _) | (At::Quote(began), '"') => At::Quoted(began),
            _ if own == delimiter || own == '\n' || own == '\r' => At::Start,
            (At::Start, '"') => At::Quoted(line),
            (At::Blanks, '"') => bail!("line {line} has a blank before a quote; take it out"),
            (At::Start | At::Blanks, ' ' | '\t') => At::Blanks,
            (At::Quote(_) | At::Closed, ' ' | '\t') => At::Closed,
            (At::Quote(_) | At::Closed, _) => {
                bail!("line {line} has text after a closing quote; {REMEDY}")
            }
            _ => At::Plain,
        };
        line += u64::from(own == '\n');
    }
    if let At::Quoted(began) = at {
        bail!("line {began} opens a quote that never closes; {REMEDY}");
    }
    Ok(())
}

/// The reader's own count stops where the record before it does, short of any further line ends.
fn line_of(record: &csv::StringRecord, text: &str) -> u64 {
    let Some(position) = record.position() else { return 0 };
    let ends = text.as_bytes().get(position.byte() as usize..).unwrap_or_default().iter();
    let ends = ends.take_while(|own| b"\r\n".contains(own));
    position.line() + ends.filter(|own| **own == b'\n').count() as u64
}

pub fn value(field: &str, kind: Type) -> Result<Value<'static>> {
    Ok(match kind {
        _ if field.is_empty() => Value::NULL,
        Type::Text => field.into(),
        Type::Integer => Value::from(field.parse::<Decimal>()?).get::<i128>()?.into(),
        _ if kind.is_numeric() => field.parse::<Decimal>()?.into(),
        Type::Boolean => Value::parse(&field.to_lowercase())
            .and_then(|own| own.get::<bool>())
            .ok()
            .with_context(|| format!("{field:?} is not true, false, 1 or 0"))?
            .into(),
        Type::Date | Type::Datetime | Type::Timestamp => {
            let moment: Moment = field.parse()?;
            ensure!(moment.is_real_day(), "{field:?} is no day of the calendar");
            moment.to_value(kind)?
        }
        _ => bail!("a file's field cannot be read as {kind:?}"),
    })
}
