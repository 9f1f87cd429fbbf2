//! Formats times in the `format` of a date field.

use plugin_sdk::{Moment, Value, Zone};
use serde_json::Value as Json;

/// The sink appends this to a format that has become too coarse for its column.
const FALLBACK: &str = "||strict_date_optional_time_nanos";
const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// The formats of a field that the sink can write, in the order in which the server tries them.
pub struct DateFormats {
    formats: Vec<DateFormat>,
    has_fallback: bool,
}

enum DateFormat {
    /// ISO 8601, as in events.
    Iso,
    /// A count since 1970, in units of ten to this power of nanoseconds.
    Epoch(u32),
    Pattern(Vec<PatternPart>),
}

/// One element of a Java `DateTimeFormatter` pattern.
enum PatternPart {
    Literal(char),
    /// A pattern letter, and how often it is repeated.
    Letter(char, usize),
}

/// Returns the mapping with a format that accepts every time.
pub fn with_fallback(field: &Json) -> Json {
    let mut field = field.clone();
    if let Some(format) = field["format"].as_str() {
        field["format"] = format!("{format}{FALLBACK}").into();
    }
    field
}

impl DateFormats {
    pub fn of(field: &Json) -> Self {
        let text = field["format"].as_str().unwrap_or("date_optional_time");
        let (text, has_fallback) =
            text.strip_suffix(FALLBACK).map_or((text, false), |rest| (rest, true));
        let is_english = field["locale"].as_str().is_none_or(|locale| locale.starts_with("en"));
        let formats = text.strip_prefix('8').unwrap_or(text).split("||").map(str::trim);
        let formats = formats.filter(|format| is_english || !format.contains("MMM"));
        Self { formats: formats.filter_map(DateFormat::parse).collect(), has_fallback }
    }

    /// Whether times can be written in the ISO form that events use.
    pub fn accepts_iso(&self) -> bool {
        self.formats.iter().any(|format| matches!(format, DateFormat::Iso))
    }

    /// Formats the time without losing precision, if any of the formats can. `iso` is the value as
    /// the event has it.
    pub fn format(&self, moment: &Moment, iso: &Value) -> Option<Value<'static>> {
        let (mut candidates, mut follows_epoch) = (Vec::new(), false);
        for format in &self.formats {
            let formatted = match format {
                DateFormat::Iso => Some(iso.clone().into_owned()),
                DateFormat::Epoch(digits) => format_epoch(moment, *digits),
                DateFormat::Pattern(parts) => format_pattern(moment, parts).map(Value::from),
            };
            // The server uses the first format that parses, so it would read digits as an epoch.
            let is_misread =
                |formatted: &Value| follows_epoch && formatted.text().parse::<f64>().is_ok();
            candidates.extend(formatted.filter(|formatted| !is_misread(formatted)));
            follows_epoch |= matches!(format, DateFormat::Epoch(_));
        }
        // Some versions of Elasticsearch 7 cannot parse an epoch before 1970.
        let best = candidates
            .into_iter()
            .min_by_key(|formatted| (formatted != iso, formatted.json().starts_with('-')));
        best.or_else(|| self.has_fallback.then(|| iso.clone().into_owned()))
    }
}

impl DateFormat {
    fn parse(text: &str) -> Option<Self> {
        let name = text.strip_prefix("strict").unwrap_or(text).replace('_', "").to_lowercase();
        let pattern = match &*name {
            "dateoptionaltime" | "dateoptionaltimenanos" | "iso8601" => return Some(Self::Iso),
            "epochmillis" => return Some(Self::Epoch(6)),
            "epochsecond" => return Some(Self::Epoch(9)),
            "date" | "yearmonthday" => "yyyy-MM-dd",
            "datehour" => "yyyy-MM-dd'T'HH",
            "datehourminute" => "yyyy-MM-dd'T'HH:mm",
            "datehourminutesecond" => "yyyy-MM-dd'T'HH:mm:ss",
            "datehourminutesecondmillis" | "datehourminutesecondfraction" => {
                "yyyy-MM-dd'T'HH:mm:ss.SSS"
            }
            "datetime" => "yyyy-MM-dd'T'HH:mm:ss.SSSX",
            "datetimenomillis" => "yyyy-MM-dd'T'HH:mm:ssX",
            "basicdate" => "yyyyMMdd",
            "basicdatetime" => "yyyyMMdd'T'HHmmss.SSSX",
            "basicdatetimenomillis" => "yyyyMMdd'T'HHmmssX",
            _ => text,
        };
        let (mut parts, mut is_quoted) = (Vec::new(), false);
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '\'' if characters.next_if_eq(&'\'').is_some() => {
                    parts.push(PatternPart::Literal('\''))
                }
                '\'' => is_quoted = !is_quoted,
                _ if is_quoted => parts.push(PatternPart::Literal(character)),
                // Optional sections are written too.
                '[' | ']' => {}
                _ if character.is_ascii_alphabetic() => {
                    let repeats = std::iter::from_fn(|| characters.next_if_eq(&character)).count();
                    parts.push(PatternPart::Letter(character, repeats + 1));
                }
                _ => parts.push(PatternPart::Literal(character)),
            }
        }
        Some(Self::Pattern(parts))
    }
}

fn format_epoch(moment: &Moment, digits: u32) -> Option<Value<'static>> {
    let (nanos, unit) = (moment.unix_nanos(), 10_i128.pow(digits));
    match (nanos / unit, nanos % unit) {
        (whole, 0) => Some(whole.into()),
        (whole, rest @ 1..) => {
            let text = format!("{whole}.{rest:0width$}", width = digits as usize);
            Some(text.trim_end_matches('0').into())
        }
        _ => None,
    }
}

/// Formats the time in UTC, which the server assumes if a pattern has no offset.
fn format_pattern(moment: &Moment, parts: &[PatternPart]) -> Option<String> {
    let Moment { year, month, day, hour, minute, second, nanosecond, .. } =
        moment.in_zone(Zone::Utc).ok()?;
    let has = |letters: &str| {
        parts
            .iter()
            .any(|part| matches!(part, PatternPart::Letter(letter, _) if letters.contains(*letter)))
    };
    let is_lossless = has("yu")
        && has("M")
        && has("d")
        && (hour == 0 || has("Hh"))
        && has("h") == has("a")
        && (minute == 0 || has("m"))
        && (second == 0 || has("s"))
        && (nanosecond == 0 || has("S"));
    let mut text = is_lossless.then(String::new)?;
    for part in parts {
        let (letter, width) = match *part {
            PatternPart::Literal(character) => {
                text.push(character);
                continue;
            }
            PatternPart::Letter(letter, width) => (letter, width),
        };
        let number = |number: i32| format!("{number:0width$}");
        let piece = match (letter, width) {
            ('y' | 'u', 2) if (2000..2100).contains(&year) => number(i32::from(year) - 2000),
            ('y' | 'u', 1 | 4) if (1..=9999).contains(&year) => number(year.into()),
            ('M', 1 | 2) => number(month.into()),
            ('M', 3) => (*MONTHS.get(usize::try_from(month - 1).ok()?)?).into(),
            ('d', 1 | 2) => number(day.into()),
            ('H', 1 | 2) => number(hour.into()),
            ('h', 1 | 2) => number(i32::from((hour + 11) % 12 + 1)),
            ('a', 1) => if hour < 12 { "AM" } else { "PM" }.into(),
            ('m', 1 | 2) => number(minute.into()),
            ('s', 1 | 2) => number(second.into()),
            ('S', 1..=9) => {
                let unit = 10_i32.pow(9 - width as u32);
                (nanosecond % unit == 0).then(|| number(nanosecond / unit))?
            }
            ('X', _) | ('Z', 5) => "Z".into(),
            ('x', 1) => "+00".into(),
            ('x', 2 | 4) | ('Z', 1..=3) => "+0000".into(),
            ('x', _) => "+00:00".into(),
            _ => return None,
        };
        text += &piece;
    }
    Some(text)
}
