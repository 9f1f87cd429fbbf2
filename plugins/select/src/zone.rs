//! Converts between instants and the local time of a time zone.

use jiff::civil::DateTime;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;
use plugin_sdk::{Context, Moment, Result, Type, Value, Zone};

pub fn parse(name: Option<&str>) -> Result<TimeZone> {
    let Some(name) = name else { return Ok(TimeZone::UTC) };
    let zone = DateTimeParser::new().parse_time_zone(name).ok();
    zone.with_context(|| format!("`{name}` is no time zone such as Europe/Paris or +08:00"))
}

/// Shifts the time of a value that is about to lose or gain a zone. The CAST that follows keeps it.
pub fn shift<'a>(value: Value<'a>, (from, to): (Type, Type), zone: &TimeZone) -> Result<Value<'a>> {
    let (read_in, shown_in) = match (from, to) {
        (Type::Timestamp, Type::Datetime | Type::Date) => (&TimeZone::UTC, zone),
        (Type::Datetime | Type::Date, Type::Timestamp) => (zone, &TimeZone::UTC),
        _ => return Ok(value),
    };
    let moment: Moment = value.get()?;
    if !moment.is_real_day() {
        return Ok(value);
    }
    let Moment { year, month, day, hour, minute, second, nanosecond, .. } =
        moment.in_zone(Zone::Utc)?;
    let clock = DateTime::new(year, month, day, hour, minute, second, nanosecond)?;
    Ok(shown_in.to_datetime(read_in.to_timestamp(clock)?).to_string().into())
}
