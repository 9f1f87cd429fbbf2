//! Parses dates and times as a spreadsheet writes them: `15.03.2024 9:30`, `3/15/2024`, `15-Mar-2024`.

use plugin_sdk::{Context, Moment, Result, Type, Value, ensure};
use serde::Deserialize;

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

pub fn read(field: &str, kind: Type, order: DateOrder) -> Result<Value<'static>> {
    let moment = field.parse::<Moment>().ok().or_else(|| parse(field, order));
    let moment = moment.with_context(|| {
        format!("{field:?} is not a date with a year of four digits; write it as 2024-03-15, or 2024-03-15 09:30:00")
    })?;
    ensure!(moment.is_real_day(), "{field:?} is no day of the calendar");
    moment.to_value(kind)
}

/// In a date that is separated by dots, the day comes before the month.
pub fn has_dots(field: &str) -> bool {
    field.trim_start_matches(|c: char| c.is_ascii_digit()).starts_with('.')
}

fn parse(field: &str, order: DateOrder) -> Option<Moment> {
    let time_begins = field.find(':').map_or(field.len(), |colon| {
        field[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len()
    });
    let (date, time) = field.split_at(time_begins);
    let parts: Vec<&str> = date
        .trim_end_matches('T')
        .split(['.', '/', '-', ',', ' '])
        .filter(|part| !part.is_empty())
        .collect();
    let (year, month, day) = match parts[..] {
        [year, month, day] if year.len() == 4 && year.parse::<u16>().is_ok() => (year, month, day),
        [month, day, year] if month_named(month).is_some() => (year, month, day),
        [day, month, year] if month_named(month).is_some() || order == DateOrder::DayFirst => {
            (year, month, day)
        }
        [month, day, year] => (year, month, day),
        _ => return None,
    };
    let month = month_named(month).or_else(|| month.parse().ok())?;
    format!("{year}-{month:02}-{day:0>2}{}", iso_time(time)?).parse().ok()
}

fn month_named(word: &str) -> Option<usize> {
    let word = word.to_lowercase();
    Some(MONTHS.iter().position(|month| word.len() >= 3 && month.starts_with(&word))? + 1)
}

/// The time as it follows a date in ISO 8601.
fn iso_time(time: &str) -> Option<String> {
    if time.is_empty() {
        return Some(String::new());
    }
    let time = time.to_uppercase();
    let (hour, rest) = time.split_once(':')?;
    let hour: u8 = hour.parse().ok()?;
    let (hour, rest) = match (rest.strip_suffix("AM"), rest.strip_suffix("PM")) {
        (None, None) => (hour, rest),
        _ if !(1..=12).contains(&hour) => return None,
        (Some(rest), _) => (hour % 12, rest),
        (_, Some(rest)) => (hour % 12 + 12, rest),
    };
    Some(format!("T{hour:02}:{}", rest.trim_end().replace(',', ".")))
}
