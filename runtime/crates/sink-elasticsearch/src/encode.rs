//! Puts a value in the form that its field takes, and refuses one that the field would change.

use std::fmt;

use cdc_sink_kit::options::Options;
use plugin_sdk::{Column, Decimal, Kind, Moment, Row, Type, Value};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use crate::date_format::DateFormats;
use crate::index::one_line;
use crate::number::{Fit, NumberType};
use crate::{date_format, mapping};

/// For one field.
pub struct Encoder {
    path: String,
    mapping: Json,
    /// None for a member of JSON that no shape declares.
    column: Option<Column>,
    /// The user has named the field's type in `types`.
    is_chosen: bool,
    /// Its values are JSON in a string.
    parses_json: bool,
    field: Field,
}

pub enum Field {
    /// It indexes nothing, or the server refuses what it cannot read.
    Other,
    Text,
    Binary,
    Boolean,
    Number(NumberType),
    Date(DateFormats),
    /// With its members by name.
    Object(Vec<(String, Encoder)>),
}

/// A value that its field cannot hold.
#[derive(Debug)]
pub struct Misfit {
    pub path: String,
    cause: String,
    /// The mapping that the field is to get, where the sink may change it for a value's sake.
    pub wider: Option<Json>,
}

/// None where the value stays as it is.
type Encoded = Result<Option<Value<'static>>, Box<Misfit>>;

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Misfit {}

pub fn is_temporal(kind: Type) -> bool {
    matches!(kind, Type::Date | Type::Datetime | Type::Timestamp)
}

impl Field {
    /// Without its members.
    pub fn of(mapping: &Json) -> Self {
        if let Some(number) = NumberType::of(mapping) {
            return Self::Number(number);
        }
        match mapping::type_of(mapping) {
            "text" | "keyword" | "wildcard" | "match_only_text" | "search_as_you_type" => {
                Self::Text
            }
            "binary" => Self::Binary,
            "boolean" => Self::Boolean,
            "date" | "date_nanos" => Self::Date(DateFormats::of(mapping)),
            _ if mapping::has_members(mapping) => Self::Object(Vec::new()),
            _ => Self::Other,
        }
    }
}

impl Encoder {
    /// `mapping` is null where the field is yet to be created.
    pub fn new(path: &str, mapping: &Json, column: &Column, is_chosen: bool) -> Self {
        let parses_json = column.kind == Type::Json && !column.inferred;
        Self { is_chosen, parses_json, ..Self::of_member(path.into(), mapping, Some(column)) }
    }

    fn of_member(path: String, mapping: &Json, column: Option<&Column>) -> Self {
        let mut field = if mapping.is_null() { Field::Other } else { Field::of(mapping) };
        if let Field::Object(members) = &mut field {
            for (name, mapping) in mapping["properties"].as_object().into_iter().flatten() {
                let mut declared = column.iter().flat_map(|column| &column.members);
                let member = declared.find(|member| member.name == *name && !member.untyped);
                let encoder = Self::of_member(format!("{path}.{name}"), mapping, member);
                members.push((name.clone(), encoder));
            }
        }
        let (mapping, column) = (mapping.clone(), column.cloned());
        Self { path, mapping, column, is_chosen: false, parses_json: false, field }
    }

    /// For values that are stored under the `old` mapping: only what has another one needs a look.
    pub fn for_stored(mut self, old: &Json) -> Option<Self> {
        let is_date = |mapping| mapping::type_of(mapping) == "date";
        if self.mapping == *old || (is_date(&self.mapping) && is_date(old)) {
            return None;
        }
        if let Field::Object(members) = &mut self.field {
            let changed = |(name, member): (String, Self)| {
                let member = member.for_stored(&old["properties"][&name])?;
                Some((name, member))
            };
            *members = members.drain(..).filter_map(changed).collect();
        }
        Some(self)
    }

    /// Whether every value is sure to stay as it is, or else to be refused.
    pub fn keeps_values(&self, options: &Options) -> bool {
        let Some(column) = &self.column else { return false };
        let is_shifted = column.kind == Type::Datetime && options.has_timezone();
        match &self.field {
            _ if column.kind == Type::Json || is_shifted => false,
            Field::Boolean => column.kind == Type::Boolean,
            Field::Number(_) => column.kind.is_numeric(),
            Field::Date(formats) => formats.takes_iso() || !is_temporal(column.kind),
            _ => true,
        }
    }

    /// Whether values need no look at all.
    pub fn takes_all(&self, options: &Options) -> bool {
        self.keeps_values(options)
            && match &self.field {
                Field::Number(_) | Field::Object(_) => false,
                Field::Date(_) => self.skips_malformed(),
                _ => true,
            }
    }

    pub fn encode(&self, value: &Value, options: &Options) -> Encoded {
        let converted = match (self.kind(), value.kind()) {
            (Some(Type::Json), Kind::String) if self.parses_json => {
                let json = serde_json::from_str::<Box<RawValue>>(&value.text()).ok();
                let parsed =
                    json.and_then(|json| Some(Value::parse(&one_line(&json)).ok()?.into_owned()));
                Some(parsed.ok_or_else(|| self.misfit(value, "is not JSON"))?)
            }
            (Some(Type::Datetime), Kind::String) if options.has_timezone() => {
                let instant = value.get().and_then(|moment| options.instant(moment));
                Some(instant.map_err(|_| self.misfit(value, "is not a time"))?.into())
            }
            _ => None,
        };
        Ok(self.encode_json(converted.as_ref().unwrap_or(value), options)?.or(converted))
    }

    fn encode_json(&self, value: &Value, options: &Options) -> Encoded {
        match (&self.field, value.kind()) {
            (_, Kind::Null) | (Field::Other | Field::Binary, _) => Ok(None),
            (Field::Text, Kind::Nested) if has_object(value) => Ok(Some(value.json().into())),
            (Field::Text, _) => Ok(None),
            (_, Kind::Nested) if value.json().starts_with('[') => self.encode_items(value, options),
            (Field::Object(members), Kind::Nested) => {
                let object =
                    Row::parse(value.json()).map_err(|_| self.misfit(value, "is not JSON"))?;
                let mut changed = None;
                for (name, member) in members {
                    let Some(value) = object.exact(name) else { continue };
                    if let Some(encoded) = member.encode(value, options)? {
                        changed.get_or_insert_with(|| object.clone()).set_exact(name, encoded);
                    }
                }
                changed.map(|object| self.parse(&object.to_json())).transpose()
            }
            (Field::Object(_), _) => Err(self.misfit(value, "is not an object")),
            (_, Kind::Nested) => Err(self.misfit(value, "is an object")),
            (Field::Boolean, _) => match &*value.canonical() {
                "true" | "false" => Ok(None),
                "0" => Ok(Some(false.into())),
                "1" => Ok(Some(true.into())),
                _ => Err(self.misfit(value, "is neither 0 nor 1")),
            },
            (Field::Number(number), _) => self.encode_number(*number, value),
            (Field::Date(formats), _) if self.kind().is_some_and(is_temporal) => {
                self.encode_time(formats, value)
            }
            // Text or a number in the field's own format.
            (Field::Date(_), _) => Ok(None),
        }
    }

    fn encode_items(&self, array: &Value, options: &Options) -> Encoded {
        let items = serde_json::from_str::<Vec<&RawValue>>(array.json());
        let (mut encoded, mut has_changed) = (Vec::new(), false);
        for item in items.map_err(|_| self.misfit(array, "is not JSON"))? {
            let item = self.parse(item.get())?;
            let changed = self.encode_json(&item, options)?;
            has_changed |= changed.is_some();
            encoded.push(changed.unwrap_or(item));
        }
        let joined = || encoded.iter().map(Value::json).collect::<Vec<_>>().join(",");
        has_changed.then(|| self.parse(&format!("[{}]", joined()))).transpose()
    }

    fn encode_number(&self, field: NumberType, value: &Value) -> Encoded {
        let text = value.text();
        let number = match value.kind() {
            Kind::Boolean => return Ok(Some(u8::from(text == "true").into())),
            Kind::String if matches!(&*text, "NaN" | "Infinity" | "-Infinity") => {
                return self.malformed(value, "is not finite");
            }
            // JSON's grammar keeps out "007", "+7" and "", which the server would coerce.
            Kind::String => Value::parse(&text)
                .ok()
                .filter(|number| number.json() == text && number.get::<Decimal>().is_ok())
                .ok_or_else(|| self.misfit(value, "is not a plain number"))?,
            _ => value.borrowed(),
        };
        let digits = number.canonical();
        match field.fit(&digits) {
            Fit::Exact => {}
            _ if self.may_widen() => {
                let wider = Some(field.wider(&digits));
                return Err(Box::new(Misfit { wider, ..*self.misfit(value, "does not fit") }));
            }
            // Shapes do not say when an integer becomes unsigned.
            Fit::OutOfRange if self.is_of_columns_size(field) => {
                let wider = Some(mapping::plain("long"));
                return Err(Box::new(Misfit { wider, ..*self.misfit(value, "does not fit") }));
            }
            Fit::Changed if self.may_round(field) => {}
            Fit::Changed => return Err(self.misfit(value, "would be rounded for searches")),
            Fit::OutOfRange => return self.malformed(value, "is out of range"),
        }
        // The server would read 9007199254740993.0 through a double.
        let is_respelt = (field.is_whole() && digits != text)
            || (value.kind() == Kind::String && mapping::is_off(&self.mapping["coerce"]));
        is_respelt.then(|| self.parse(&digits)).transpose()
    }

    fn encode_time(&self, formats: &DateFormats, value: &Value) -> Encoded {
        let moment: Moment = value.get().map_err(|_| self.misfit(value, "is not a time"))?;
        if !moment.is_real_day() {
            return self.malformed(value, "is no day of the calendar");
        }
        let iso = if value.json().contains(' ') { moment.into() } else { value.borrowed() };
        let Some(spelt) = formats.spell(&moment, &iso) else {
            let cause = format!("cannot be written whole in the format {}", self.mapping["format"]);
            let wider = self.is_chosen.then(|| date_format::with_fallback(&self.mapping));
            return Err(Box::new(Misfit { wider, ..*self.misfit(value, &cause) }));
        };
        Ok((spelt != *value).then_some(spelt))
    }

    fn kind(&self) -> Option<Type> {
        self.column.as_ref().map(|column| column.kind)
    }

    fn may_widen(&self) -> bool {
        !self.is_chosen
            && self.column.as_ref().is_some_and(mapping::is_unbounded)
            && [mapping::plain("double"), mapping::plain("long"), mapping::padded_digits()]
                .contains(&self.mapping)
    }

    /// Whether it is a field below long, with as many digits as its column.
    fn is_of_columns_size(&self, field: NumberType) -> bool {
        let NumberType::Integer(_, most) = field else { return false };
        let digits = self.column.as_ref().and_then(|column| column.precision);
        most <= i32::MAX.into()
            && digits == Some(most.ilog10() + 1)
            && !self.is_chosen
            && !self.skips_malformed()
    }

    fn may_round(&self, field: NumberType) -> bool {
        match field {
            NumberType::Integer(..) | NumberType::Digits => false,
            _ if self.is_chosen => true,
            NumberType::Float => self.kind() == Some(Type::Float),
            NumberType::Double => {
                self.column
                    .as_ref()
                    .is_some_and(|column| column.kind.is_numeric() && !mapping::is_whole(column))
                    || mapping::exact_name("", &self.mapping).is_some()
            }
            _ => false,
        }
    }

    fn skips_malformed(&self) -> bool {
        self.mapping["ignore_malformed"] == true
    }

    /// A field with `ignore_malformed` keeps such a value in `_source`, and lists it in `_ignored`.
    fn malformed(&self, value: &Value, cause: &str) -> Encoded {
        match self.skips_malformed() {
            true => Ok(None),
            false => Err(self.misfit(value, &format!("{cause}, and there is no ignore_malformed"))),
        }
    }

    fn parse(&self, json: &str) -> Result<Value<'static>, Box<Misfit>> {
        let parsed = Value::parse(json).map(Value::into_owned);
        parsed.map_err(|_| self.misfit(&json.into(), "is not JSON"))
    }

    fn misfit(&self, value: &Value, cause: &str) -> Box<Misfit> {
        let (path, kind) = (self.path.clone(), mapping::type_of(&self.mapping));
        let cause = format!("in the {kind} field {path}, {value} {cause}");
        Box::new(Misfit { path, cause, wider: None })
    }
}

/// A field of text takes arrays, and no objects.
fn has_object(value: &Value) -> bool {
    fn within(json: &Json) -> bool {
        json.is_object() || json.as_array().is_some_and(|items| items.iter().any(within))
    }
    value.to_serde().ok().is_none_or(|json| within(&json))
}
