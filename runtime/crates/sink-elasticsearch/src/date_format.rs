//! Spells times in the `format` of a date field.

use plugin_sdk::{Moment, Value, Zone};
use serde_json::Value as Json;

/// What the sink adds to a format that has become too coarse for its column.
const FALLBACK: &str = "||strict_date_optional_time_nanos";
const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// Those of a field's formats that the sink can write, in the server's order.
pub struct DateFormats {
    formats: Vec<Format>,
    has_fallback: bool,
}

enum Format {
    /// As events have it.
    Iso,
    /// With the digits that its unit has in nanoseconds.
    Epoch(u32),
    Pattern(Vec<Part>),
}

/// Of a pattern of Java's DateTimeFormatter.
enum Part {
    Literal(char),
    /// With how often it is repeated.
    Letter(char, usize),
}

/// The field, made to take every time.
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
        Self { formats: formats.filter_map(Format::parse).collect(), has_fallback }
    }

    /// Whether times go as events have them.
    pub fn takes_iso(&self) -> bool {
        self.formats.iter().any(|format| matches!(format, Format::Iso))
    }

    /// The time in a format that loses nothing of it, if there is one. `iso` is the event's form.
    pub fn spell(&self, moment: &Moment, iso: &Value) -> Option<Value<'static>> {
        let (mut spellings, mut follows_epoch) = (Vec::new(), false);
        for format in &self.formats {
            let spelt = match format {
                Format::Iso => Some(iso.clone().into_owned()),
                Format::Epoch(digits) => spell_epoch(moment, *digits),
                Format::Pattern(parts) => spell_pattern(moment, parts).map(Value::from),
            };
            // The server takes the first format that can read the text.
            let is_misread = |spelt: &Value| follows_epoch && spelt.text().parse::<f64>().is_ok();
            spellings.extend(spelt.filter(|spelt| !is_misread(spelt)));
            follows_epoch |= matches!(format, Format::Epoch(_));
        }
        // Some versions of Elasticsearch 7 read no epoch before 1970.
        let best =
            spellings.into_iter().min_by_key(|spelt| (spelt != iso, spelt.json().starts_with('-')));
        best.or_else(|| self.has_fallback.then(|| iso.clone().into_owned()))
    }
}

impl Format {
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
                '\'' if characters.next_if_eq(&'\'').is_some() => parts.push(Part::Literal('\'')),
                '\'' => is_quoted = !is_quoted,
                _ if is_quoted => parts.push(Part::Literal(character)),
                // Optional sections are written too.
                '[' | ']' => {}
                _ if character.is_ascii_alphabetic() => {
                    let repeats = std::iter::from_fn(|| characters.next_if_eq(&character)).count();
                    parts.push(Part::Letter(character, repeats + 1));
                }
                _ => parts.push(Part::Literal(character)),
            }
        }
        Some(Self::Pattern(parts))
    }
}

fn spell_epoch(moment: &Moment, digits: u32) -> Option<Value<'static>> {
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

/// In UTC, which the server assumes where a pattern has no offset.
fn spell_pattern(moment: &Moment, parts: &[Part]) -> Option<String> {
    let Moment { year, month, day, hour, minute, second, nanosecond, .. } =
        moment.in_zone(Zone::Utc).ok()?;
    let has = |letters: &str| {
        parts
            .iter()
            .any(|part| matches!(part, Part::Letter(letter, _) if letters.contains(*letter)))
    };
    let is_whole = has("yu")
        && has("M")
        && has("d")
        && (hour == 0 || has("Hh"))
        && has("h") == has("a")
        && (minute == 0 || has("m"))
        && (second == 0 || has("s"))
        && (nanosecond == 0 || has("S"));
    let mut text = is_whole.then(String::new)?;
    for part in parts {
        let (letter, width) = match *part {
            Part::Literal(character) => {
                text.push(character);
                continue;
            }
            Part::Letter(letter, width) => (letter, width),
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
