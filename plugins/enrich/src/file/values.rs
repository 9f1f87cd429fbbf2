//! Reads a column's fields as a type. `1,234` and `01/02/2024` can be read in two ways, so the
//! other fields must show which is meant.

use plugin_sdk::{Context, Decimal, Result, Type, Value, anyhow, bail};

use super::{CsvFile, DateOrder, DecimalMark, dates, numbers};
use crate::Config;

type Values = Vec<Value<'static>>;

impl CsvFile {
    /// Parses the column at `position`, giving one value for each record.
    pub fn values(&self, position: usize, kind: Type, config: &Config) -> Result<Values> {
        match kind {
            Type::Text => self.read_all(position, |field| Ok(field.into())),
            Type::Boolean => self.read_all(position, boolean),
            Type::Date | Type::Datetime | Type::Timestamp => self.dates(position, kind, config),
            _ if kind.is_numeric() => self.numbers(position, kind, config),
            _ => bail!("a file's field cannot be read as {kind:?}"),
        }
    }

    /// Refuses a column of keys that have lost digits.
    pub fn check_keys(&self, position: usize) -> Result<()> {
        self.read_all(position, |field| numbers::check_is_not_rounded(field).map(|()| Value::NULL))
            .map(drop)
    }

    fn numbers(&self, position: usize, kind: Type, config: &Config) -> Result<Values> {
        let parser = |kind, mark| move |field: &str| numbers::read(field, kind, mark);
        // A spreadsheet that writes decimal commas does not separate its fields with commas.
        let is_plain = self.delimiter == ','
            && self.fields(position).all(|field| field.parse::<Decimal>().is_ok());
        if let Some(mark) = config.decimal.or(is_plain.then_some(DecimalMark::Point)) {
            return self.read_all(position, parser(kind, mark));
        }
        let marks = [DecimalMark::Point, DecimalMark::Comma];
        // A file has one decimal mark, which another of its columns of numbers may show.
        let tie_break = || {
            let columns = self
                .shape
                .columns
                .iter()
                .enumerate()
                .filter(|(_, column)| column.kind.is_numeric());
            let [point, comma] = marks.map(|mark| {
                columns.clone().all(|(position, _)| {
                    self.read_all(position, parser(Type::Decimal, mark)).is_ok()
                })
            });
            (point != comma).then_some(usize::from(comma))
        };
        let parsers = marks.map(|mark| parser(kind, mark));
        self.read_either(position, parsers, tie_break, r#"decimal = "." or decimal = ",""#)
    }

    fn dates(&self, position: usize, kind: Type, config: &Config) -> Result<Values> {
        let parser = |order| move |field: &str| dates::read(field, kind, order);
        if let Some(order) = config.dates {
            return self.read_all(position, parser(order));
        }
        let tie_break = || self.fields(position).all(dates::has_dots).then_some(0);
        let parsers = [DateOrder::DayFirst, DateOrder::MonthFirst].map(parser);
        self.read_either(
            position,
            parsers,
            tie_break,
            r#"dates = "day-first" or dates = "month-first""#,
        )
    }

    /// Uses the parser that accepts every field. If both do and they differ, `tie_break` may choose.
    fn read_either(
        &self,
        position: usize,
        parsers: [impl Fn(&str) -> Result<Value<'static>>; 2],
        tie_break: impl FnOnce() -> Option<usize>,
        setting: &str,
    ) -> Result<Values> {
        let both = match parsers.each_ref().map(|parser| self.read_all(position, parser)) {
            [Ok(one), Ok(other)] => [one, other],
            [Ok(values), Err(_)] | [Err(_), Ok(values)] => return Ok(values),
            [Err(_), Err(_)] => {
                self.read_all(position, |field| parsers[1](field).or_else(|_| parsers[0](field)))?;
                let [one, other] = parsers.map(|parser| {
                    let fails = |fields: &[String]| {
                        !fields[position].is_empty() && parser(&fields[position]).is_err()
                    };
                    self.records.iter().position(|(_, fields)| fails(fields)).unwrap_or_default()
                });
                let [one, other] =
                    [one.min(other), one.max(other)].map(|index| self.locate(index, position));
                bail!("{one} and {other} are written in two ways; write them alike");
            }
        };
        let differing = (0..self.records.len()).find(|index| both[0][*index] != both[1][*index]);
        match differing.map_or(Ok(0), |index| tie_break().ok_or(index)) {
            Ok(choice) => Ok(both.into_iter().nth(choice).unwrap_or_default()),
            Err(index) => {
                let (field, [one, other]) = (
                    self.locate(index, position),
                    both.each_ref().map(|values| values[index].text()),
                );
                bail!("{field} could be {one} or {other}; set {setting}")
            }
        }
    }

    fn read_all(
        &self,
        position: usize,
        read: impl Fn(&str) -> Result<Value<'static>>,
    ) -> Result<Values> {
        let name = &self.shape.columns[position].name;
        let value = |(line, fields): &(u64, Vec<String>)| match fields[position].as_str() {
            "" => Ok(Value::NULL),
            field => read(field).with_context(|| format!("line {line}, column {name}")),
        };
        self.records.iter().map(value).collect()
    }

    fn fields(&self, position: usize) -> impl Iterator<Item = &str> {
        self.records
            .iter()
            .map(move |(_, fields)| fields[position].as_str())
            .filter(|field| !field.is_empty())
    }

    fn locate(&self, index: usize, position: usize) -> String {
        let (line, fields) = &self.records[index];
        format!("line {line}, column {}: {:?}", self.shape.columns[position].name, fields[position])
    }
}

fn boolean(field: &str) -> Result<Value<'static>> {
    match field.to_lowercase().as_str() {
        "true" | "yes" | "1" => Ok(true.into()),
        "false" | "no" | "0" => Ok(false.into()),
        _ => Err(anyhow!("{field:?} is not true, false, yes, no, 1 or 0")),
    }
}
