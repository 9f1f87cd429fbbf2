//! Reads a CSV file as a table, in the ways that spreadsheets save one.

mod dates;
mod header;
mod numbers;
mod quotes;
mod values;

use plugin_sdk::{Column, Result, Shape, TableName, Type, anyhow, bail, ensure};

pub use self::dates::DateOrder;
use self::header::Header;
pub use self::numbers::DecimalMark;
use crate::Config;

pub struct CsvFile {
    /// It has only the columns that the config names.
    pub shape: Shape,
    /// Each record's line, and its fields in the order of those columns.
    pub records: Vec<(u64, Vec<String>)>,
    delimiter: char,
}

impl CsvFile {
    pub fn read(bytes: &[u8], config: &Config) -> Result<Self> {
        let Header { text, line: first_line, delimiter } = Header::find(decode(bytes)?, config)?;
        quotes::check(text, delimiter, first_line)?;
        let mut reader = reader(text, delimiter);
        let header = reader.headers()?.clone();
        ensure!(!header.is_empty(), "it is empty; a line must name the columns");
        let (shape, positions) = named_columns(&header, delimiter, config)?;

        let mut records = Vec::new();
        for record in reader.records() {
            let record = record?;
            let line = first_line - 1 + line_of(&record, text);
            if record.iter().all(str::is_empty) {
                continue;
            }
            let (count, wanted) = (record.len(), header.len());
            ensure!(
                count == wanted,
                "line {line} has {count} fields, and the header on line {first_line} has {wanted}. \
                 Put a field that holds {delimiter:?} in quotes, and take out lines that are no rows"
            );
            records.push((
                line,
                positions.iter().map(|at| unwrap_text(&record[*at]).to_owned()).collect(),
            ));
        }
        Ok(Self { shape, records, delimiter })
    }
}

fn decode(bytes: &[u8]) -> Result<&str> {
    const REMEDY: &str = "save it as \"CSV UTF-8\"";
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}')),
        Ok(_) => bail!("it is not UTF-8; {REMEDY}"),
        Err(error) => {
            let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            bail!("line {line} is not UTF-8; {REMEDY}")
        }
    }
}

fn reader(text: &str, delimiter: char) -> csv::Reader<&[u8]> {
    let mut options = csv::ReaderBuilder::new();
    options.delimiter(delimiter as u8).trim(csv::Trim::All).flexible(true);
    options.from_reader(text.as_bytes())
}

/// The columns that the config names, and the position of each in the header.
fn named_columns(
    header: &csv::StringRecord,
    delimiter: char,
    config: &Config,
) -> Result<(Shape, Vec<usize>)> {
    let name = TableName::new("", config.with.as_deref().unwrap_or_default());
    let all = header.iter().map(|name| Column::new(name, Type::Text)).collect();
    let (all, mut named) =
        (Shape::new(name.clone(), Vec::new(), all), Shape::new(name, Vec::new(), Vec::new()));
    let mut positions = Vec::new();
    for name in config.file_columns() {
        let column = all.column(name).map_err(|error| match header.len() {
            1 => anyhow!("{error:#} (if {delimiter:?} does not part its fields, set `delimiter`)"),
            _ => anyhow!("{error:#}"),
        })?;
        let found: Vec<usize> = (0..header.len()).filter(|at| header[*at] == column.name).collect();
        ensure!(found.len() == 1, "it has two columns named {}", column.name);
        if named.exact(&column.name).is_none() {
            named.columns.push(column.clone());
            positions.extend(found);
        }
    }
    for (name, kind) in &config.types {
        named.set_column(Column::new(name, *kind))?;
    }
    Ok((named, positions))
}

/// `="007"` is how a file keeps a spreadsheet from taking text for a number.
fn unwrap_text(field: &str) -> &str {
    let text = field.strip_prefix("=\"").and_then(|text| text.strip_suffix('"'));
    text.filter(|text| !text.contains('"')).unwrap_or(field)
}

/// The line on which a record starts. The reader's count stops at the end of the previous record,
/// before any further line ends.
fn line_of(record: &csv::StringRecord, text: &str) -> u64 {
    let Some(position) = record.position() else { return 0 };
    let ends = text.as_bytes().get(position.byte() as usize..).unwrap_or_default().iter();
    let ends = ends.take_while(|byte| b"\r\n".contains(byte));
    position.line() + ends.filter(|byte| **byte == b'\n').count() as u64
}
