//! Converts a value to the form that its field accepts, and rejects a value that the field would
//! change.

use cdc_sink_kit::options::SinkOptions;
use plugin_sdk::{Column, Decimal, Kind, Moment, Row, Type, Value};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use crate::date_format::DateFormats;
use crate::index::to_single_line;
use crate::number::{NumberFit, NumberType};
use crate::{date_format, mapping};

/// Encodes the values of one field.
pub struct FieldEncoder {
    path: String,
    mapping: Json,
    /// `None` for a JSON member that no shape declares.
    column: Option<Column>,
    /// Whether the `types` setting names the field's type.
    has_type_override: bool,
    /// Whether the column's values are strings that contain JSON.
    parses_json: bool,
    field: FieldType,
}

pub enum FieldType {
    /// A field that indexes nothing, or whose values the server validates itself.
    Other,
    Text,
    Binary,
    Boolean,
    Number(NumberType),
    Date(DateFormats),
    /// An object, with the encoders of its members by name.
    Object(Vec<(String, FieldEncoder)>),
}

/// A value that its field cannot hold.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct ValueMismatch {
    pub path: String,
    cause: String,
    /// A mapping that would hold the value, if the sink is allowed to widen the field.
    pub wider: Option<Json>,
}

/// `None` if the value needs no conversion.
type EncodeResult = Result<Option<Value<'static>>, Box<ValueMismatch>>;

pub fn is_temporal(kind: Type) -> bool {
    matches!(kind, Type::Date | Type::Datetime | Type::Timestamp)
}

impl FieldType {
    /// Classifies a mapping. An object's members are left empty.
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

impl FieldEncoder {
    /// `mapping` is null if the field does not exist yet.
    pub fn new(path: &str, mapping: &Json, column: &Column, has_type_override: bool) -> Self {
        let parses_json = column.kind == Type::Json && !column.inferred;
        Self {
            has_type_override,
            parses_json,
            ..Self::for_member(path.into(), mapping, Some(column))
        }
    }

    fn for_member(path: String, mapping: &Json, column: Option<&Column>) -> Self {
        let mut field = if mapping.is_null() { FieldType::Other } else { FieldType::of(mapping) };
        if let FieldType::Object(members) = &mut field {
            for (name, mapping) in mapping["properties"].as_object().into_iter().flatten() {
                let mut declared = column.iter().flat_map(|column| &column.members);
                let member = declared.find(|member| member.name == *name && !member.untyped);
                let encoder = Self::for_member(format!("{path}.{name}"), mapping, member);
                members.push((name.clone(), encoder));
            }
        }
        let (mapping, column) = (mapping.clone(), column.cloned());
        Self { path, mapping, column, has_type_override: false, parses_json: false, field }
    }

    /// Narrows the encoder to the parts whose mapping differs from `old`, for converting stored
    /// values. Returns `None` if there are none.
    pub fn for_stored(mut self, old: &Json) -> Option<Self> {
        let is_date = |mapping| mapping::type_of(mapping) == "date";
        if self.mapping == *old || (is_date(&self.mapping) && is_date(old)) {
            return None;
        }
        if let FieldType::Object(members) = &mut self.field {
            let changed = |(name, member): (String, Self)| {
                let member = member.for_stored(&old["properties"][&name])?;
                Some((name, member))
            };
            *members = members.drain(..).filter_map(changed).collect();
        }
        Some(self)
    }

    /// Whether every value is either written unchanged or rejected.
    pub fn keeps_values(&self, options: &SinkOptions) -> bool {
        let Some(column) = &self.column else { return false };
        let is_converted_to_utc = column.kind == Type::Datetime && options.has_timezone();
        match &self.field {
            _ if column.kind == Type::Json || is_converted_to_utc => false,
            FieldType::Boolean => column.kind == Type::Boolean,
            FieldType::Number(_) => column.kind.is_numeric(),
            FieldType::Date(formats) => formats.accepts_iso() || !is_temporal(column.kind),
            _ => true,
        }
    }

    /// Whether values can be written without being inspected.
    pub fn accepts_all_values(&self, options: &SinkOptions) -> bool {
        self.keeps_values(options)
            && match &self.field {
                FieldType::Number(_) | FieldType::Object(_) => false,
                FieldType::Date(_) => self.skips_malformed(),
                _ => true,
            }
    }

    pub fn encode(&self, value: &Value, options: &SinkOptions) -> EncodeResult {
        let converted = match (self.kind(), value.kind()) {
            (Some(Type::Json), Kind::String) if self.parses_json => {
                let json = serde_json::from_str::<Box<RawValue>>(&value.text()).ok();
                let parsed = json
                    .and_then(|json| Some(Value::parse(&to_single_line(&json)).ok()?.into_owned()));
                Some(parsed.ok_or_else(|| self.mismatch(value, "is not JSON"))?)
            }
            (Some(Type::Datetime), Kind::String) if options.has_timezone() => {
                let instant = value.get().and_then(|moment| options.to_utc(moment));
                Some(instant.map_err(|_| self.mismatch(value, "is not a time"))?.into())
            }
            _ => None,
        };
        Ok(self.encode_json(converted.as_ref().unwrap_or(value), options)?.or(converted))
    }

    fn encode_json(&self, value: &Value, options: &SinkOptions) -> EncodeResult {
        match (&self.field, value.kind()) {
            (_, Kind::Null) | (FieldType::Other | FieldType::Binary, _) => Ok(None),
            (FieldType::Text, Kind::Nested) if has_object(value) => Ok(Some(value.json().into())),
            (FieldType::Text, _) => Ok(None),
            (_, Kind::Nested) if value.json().starts_with('[') => self.encode_items(value, options),
            (FieldType::Object(members), Kind::Nested) => {
                let object =
                    Row::parse(value.json()).map_err(|_| self.mismatch(value, "is not JSON"))?;
                let mut changed = None;
                for (name, member) in members {
                    let Some(value) = object.exact(name) else { continue };
                    if let Some(encoded) = member.encode(value, options)? {
                        changed.get_or_insert_with(|| object.clone()).set_exact(name, encoded);
                    }
                }
                changed.map(|object| self.parse(&object.to_json())).transpose()
            }
            (FieldType::Object(_), _) => Err(self.mismatch(value, "is not an object")),
            (_, Kind::Nested) => Err(self.mismatch(value, "is an object")),
            (FieldType::Boolean, _) => match &*value.canonical() {
                "true" | "false" => Ok(None),
                "0" => Ok(Some(false.into())),
                "1" => Ok(Some(true.into())),
                _ => Err(self.mismatch(value, "is neither 0 nor 1")),
            },
            (FieldType::Number(number), _) => self.encode_number(*number, value),
            (FieldType::Date(formats), _) if self.kind().is_some_and(is_temporal) => {
                self.encode_time(formats, value)
            }
            // Text or a number in the field's own format.
            (FieldType::Date(_), _) => Ok(None),
        }
    }

    fn encode_items(&self, array: &Value, options: &SinkOptions) -> EncodeResult {
        let items = serde_json::from_str::<Vec<&RawValue>>(array.json());
        let (mut encoded, mut has_changed) = (Vec::new(), false);
        for item in items.map_err(|_| self.mismatch(array, "is not JSON"))? {
            let item = self.parse(item.get())?;
            let changed = self.encode_json(&item, options)?;
            has_changed |= changed.is_some();
            encoded.push(changed.unwrap_or(item));
        }
        let joined = || encoded.iter().map(Value::json).collect::<Vec<_>>().join(",");
        has_changed.then(|| self.parse(&format!("[{}]", joined()))).transpose()
    }

    fn encode_number(&self, field: NumberType, value: &Value) -> EncodeResult {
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
                .ok_or_else(|| self.mismatch(value, "is not a plain number"))?,
            _ => value.borrowed(),
        };
        let digits = number.canonical();
        match field.fit(&digits) {
            NumberFit::Exact => {}
            _ if self.may_widen() => {
                let wider = Some(field.wider(&digits));
                return Err(Box::new(ValueMismatch {
                    wider,
                    ..*self.mismatch(value, "does not fit")
                }));
            }
            // Shapes do not show when an integer column becomes unsigned.
            NumberFit::OutOfRange if self.is_sized_like_column(field) => {
                let wider = Some(mapping::plain("long"));
                return Err(Box::new(ValueMismatch {
                    wider,
                    ..*self.mismatch(value, "does not fit")
                }));
            }
            NumberFit::Changed if self.may_round(field) => {}
            NumberFit::Changed => return Err(self.mismatch(value, "would be rounded for searches")),
            NumberFit::OutOfRange => return self.malformed(value, "is out of range"),
        }
        // The server would read 9007199254740993.0 through a double.
        let needs_canonical_form = (field.is_whole() && digits != text)
            || (value.kind() == Kind::String && mapping::is_false(&self.mapping["coerce"]));
        needs_canonical_form.then(|| self.parse(&digits)).transpose()
    }

    fn encode_time(&self, formats: &DateFormats, value: &Value) -> EncodeResult {
        let moment: Moment = value.get().map_err(|_| self.mismatch(value, "is not a time"))?;
        if !moment.is_real_day() {
            return self.malformed(value, "is not a valid date");
        }
        let iso = if value.json().contains(' ') { moment.into() } else { value.borrowed() };
        let Some(formatted) = formats.format(&moment, &iso) else {
            let cause = format!("cannot be written whole in the format {}", self.mapping["format"]);
            let wider = self.has_type_override.then(|| date_format::with_fallback(&self.mapping));
            return Err(Box::new(ValueMismatch { wider, ..*self.mismatch(value, &cause) }));
        };
        Ok((formatted != *value).then_some(formatted))
    }

    fn kind(&self) -> Option<Type> {
        self.column.as_ref().map(|column| column.kind)
    }

    fn may_widen(&self) -> bool {
        !self.has_type_override
            && self.column.as_ref().is_some_and(mapping::is_unbounded)
            && [mapping::plain("double"), mapping::plain("long"), mapping::padded_digits()]
                .contains(&self.mapping)
    }

    /// Whether the field is an integer type smaller than `long`, with as many digits as its column.
    fn is_sized_like_column(&self, field: NumberType) -> bool {
        let NumberType::Integer(_, max) = field else { return false };
        let digits = self.column.as_ref().and_then(|column| column.precision);
        max <= i32::MAX.into()
            && digits == Some(max.ilog10() + 1)
            && !self.has_type_override
            && !self.skips_malformed()
    }

    fn may_round(&self, field: NumberType) -> bool {
        match field {
            NumberType::Integer(..) | NumberType::PaddedDigits => false,
            _ if self.has_type_override => true,
            NumberType::Float => self.kind() == Some(Type::Float),
            NumberType::Double => {
                self.column
                    .as_ref()
                    .is_some_and(|column| column.kind.is_numeric() && !mapping::is_whole(column))
                    || mapping::exact_match_path("", &self.mapping).is_some()
            }
            _ => false,
        }
    }

    fn skips_malformed(&self) -> bool {
        self.mapping["ignore_malformed"] == true
    }

    /// A field with `ignore_malformed` keeps such a value in `_source`, and lists it in `_ignored`.
    fn malformed(&self, value: &Value, cause: &str) -> EncodeResult {
        match self.skips_malformed() {
            true => Ok(None),
            false => {
                Err(self.mismatch(value, &format!("{cause}, and there is no ignore_malformed")))
            }
        }
    }

    fn parse(&self, json: &str) -> Result<Value<'static>, Box<ValueMismatch>> {
        let parsed = Value::parse(json).map(Value::into_owned);
        parsed.map_err(|_| self.mismatch(&json.into(), "is not JSON"))
    }

    fn mismatch(&self, value: &Value, cause: &str) -> Box<ValueMismatch> {
        let (path, kind) = (self.path.clone(), mapping::type_of(&self.mapping));
        let cause = format!("in the {kind} field {path}, {value} {cause}");
        Box::new(ValueMismatch { path, cause, wider: None })
    }
}

/// A text field accepts arrays, but not objects.
fn has_object(value: &Value) -> bool {
    fn contains_object(json: &Json) -> bool {
        json.is_object() || json.as_array().is_some_and(|items| items.iter().any(contains_object))
    }
    value.to_serde().ok().is_none_or(|json| contains_object(&json))
}
