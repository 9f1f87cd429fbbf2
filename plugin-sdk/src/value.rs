//! Defines one column's value, which stays JSON text until it is asked for.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Error, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Decimal;
use crate::bytes::{is_plain, same};
use crate::scan::{Scanner, write_string};

/// A JSON value. Make one with `From`, and read it with [`Value::get`].
///
/// `==` compares the text; [`Value::canonical`] makes `7` and `7.0` equal.
///
/// ```
/// # use plugin_sdk::{Bytes, Value};
/// assert_eq!(Value::from("say \"hi\"").json(), r#""say \"hi\"""#);
/// assert_eq!(Value::from(Bytes(vec![255])).text(), "/w==");
/// assert_eq!(Value::parse("7.0")?.get::<u8>()?, 7);
/// assert!(Value::parse("7.5")?.get::<u8>().is_err());
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value<'a>(Cow<'a, str>);

/// What JSON says a [`Value`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// SQL's NULL.
    Null,
    /// `true` or `false`.
    Boolean,
    /// A number, with its exact digits.
    Number,
    /// Text, and also dates, times and bytes.
    String,
    /// An array or an object.
    Nested,
}

impl<'a> Value<'a> {
    /// SQL's NULL.
    pub const NULL: Value<'static> = Value(Cow::Borrowed("null"));

    /// Checks `json`, which must be one value on one line.
    pub fn parse(json: &'a str) -> Result<Self> {
        let mut scanner = Scanner::new(json);
        let value = Self::from_valid_json(scanner.value()?);
        scanner.end()?;
        Ok(value)
    }

    /// An array, an object or whatever else serde makes of `value`.
    pub fn from_serde(value: &impl Serialize) -> Result<Value<'static>> {
        Ok(Value::parse(&serde_json::to_string(value)?)?.into_owned())
    }

    /// Like [`parse`](Self::parse), for text that has been a value's.
    #[doc(hidden)]
    #[inline]
    pub fn from_valid_json(json: impl Into<Cow<'a, str>>) -> Self {
        Self(json.into())
    }

    /// The value as a Rust type. NULL is an error unless that is an `Option`.
    pub fn get<T: FromValue>(&self) -> Result<T> {
        T::from_value(self)
    }

    /// The value as any type that serde can read.
    pub fn to_serde<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.0)?)
    }

    /// The JSON text.
    #[inline]
    pub fn json(&self) -> &str {
        &self.0
    }

    /// What JSON says the value is.
    #[inline]
    pub fn kind(&self) -> Kind {
        match self.0.as_bytes().first() {
            Some(b'n') => Kind::Null,
            Some(b't' | b'f') => Kind::Boolean,
            Some(b'"') => Kind::String,
            Some(b'[' | b'{') => Kind::Nested,
            _ => Kind::Number,
        }
    }

    /// Whether this is SQL's NULL.
    #[inline]
    pub fn is_null(&self) -> bool {
        self.kind() == Kind::Null
    }

    /// A string's contents, and any other value's JSON.
    #[inline]
    pub fn text(&self) -> Cow<'_, str> {
        text_of(&self.0)
    }

    /// Like [`text`](Self::text), for as long as the text that the value was read from lives.
    #[inline]
    pub fn into_text(self) -> Cow<'a, str> {
        match &self.0 {
            Cow::Borrowed(json) => text_of(json),
            Cow::Owned(json) => text_of(json).into_owned().into(),
        }
    }

    /// Like [`text`](Self::text), but equal numbers are spelt the same. Use it for keys.
    pub fn canonical(&self) -> Cow<'_, str> {
        // In a number, only an exponent's letter is above the digits.
        let may_need_normalizing =
            || self.0.bytes().any(|byte| byte == b'.' || byte > b'9') || same(&*self.0, "-0");
        if self.kind() == Kind::Number
            && may_need_normalizing()
            && let Ok(number) = self.0.parse::<Decimal>()
        {
            return Cow::Owned(number.to_string());
        }
        self.text()
    }

    /// The same value, borrowed from this one.
    #[inline]
    pub fn borrowed(&self) -> Value<'_> {
        Value(Cow::Borrowed(&self.0))
    }

    /// The same value, free of the batch that it came in.
    pub fn into_owned(self) -> Value<'static> {
        Value(Cow::Owned(self.0.into_owned()))
    }

    /// Appends `text` to `out` as a JSON string.
    #[inline]
    pub fn write_text(text: &str, out: &mut String) {
        write_string(text, out);
    }

    pub(crate) fn type_error(&self, wanted: &str) -> Error {
        match self.kind() {
            Kind::Null => anyhow!("expected {wanted}, found null; read it as an Option"),
            _ => anyhow!("expected {wanted}, found {self}"),
        }
    }
}

#[inline]
fn text_of(json: &str) -> Cow<'_, str> {
    match json.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
        Some(text) if is_plain(text) => Cow::Borrowed(text),
        Some(_) => Scanner::new(json).string().unwrap_or_default(),
        None => Cow::Borrowed(json),
    }
}

/// Shows the JSON, cut short if it is long.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(80) {
            Some((cut, _)) => write!(f, "{}…", &self.0[..cut]),
            None => f.write_str(&self.0),
        }
    }
}

/// The contents of a binary column, which events carry as base64.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

/// A type that a [`Value`] can be read as. Nothing is ever rounded to fit, except into a float.
pub trait FromValue: Sized {
    /// Converts `value`, or says what was found instead.
    fn from_value(value: &Value) -> Result<Self>;
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Result<Self> {
        if value.is_null() { Ok(None) } else { value.get().map(Some) }
    }
}

impl FromValue for String {
    fn from_value(value: &Value) -> Result<Self> {
        match value.kind() {
            Kind::String => Ok(value.text().into_owned()),
            _ => Err(value.type_error("text")),
        }
    }
}

impl FromValue for bool {
    fn from_value(value: &Value) -> Result<Self> {
        match value.json() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(value.type_error("a boolean")),
        }
    }
}

impl FromValue for Bytes {
    fn from_value(value: &Value) -> Result<Self> {
        BASE64.decode(value.get::<String>()?).map(Bytes).map_err(|_| value.type_error("base64"))
    }
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::NULL, Into::into)
    }
}

impl From<&str> for Value<'_> {
    fn from(text: &str) -> Self {
        let mut json = String::with_capacity(text.len() + 2);
        write_string(text, &mut json);
        Self::from_valid_json(json)
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<bool> for Value<'_> {
    fn from(value: bool) -> Self {
        Self::from_valid_json(if value { "true" } else { "false" })
    }
}

impl From<Bytes> for Value<'_> {
    fn from(bytes: Bytes) -> Self {
        BASE64.encode(bytes.0).into()
    }
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl FromValue for $integer {
            fn from_value(value: &Value) -> Result<Self> {
                let number = (value.kind() == Kind::Number).then(|| value.canonical().parse().ok());
                number.flatten().ok_or_else(|| {
                    value.type_error(concat!("a whole number that fits ", stringify!($integer)))
                })
            }
        }

        impl From<$integer> for Value<'_> {
            fn from(number: $integer) -> Self {
                Self::from_valid_json(itoa::Buffer::new().format(number).to_owned())
            }
        }
    )*};
}
integers!(i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 usize);

macro_rules! floats {
    ($($float:ty)*) => {$(
        impl FromValue for $float {
            fn from_value(value: &Value) -> Result<Self> {
                match value.json() {
                    "\"NaN\"" => Ok(<$float>::NAN),
                    "\"Infinity\"" => Ok(<$float>::INFINITY),
                    "\"-Infinity\"" => Ok(<$float>::NEG_INFINITY),
                    json => json.parse().map_err(|_| value.type_error("a number")),
                }
            }
        }

        impl From<$float> for Value<'_> {
            fn from(number: $float) -> Self {
                match number {
                    <$float>::INFINITY => "Infinity".into(),
                    <$float>::NEG_INFINITY => "-Infinity".into(),
                    _ if number.is_nan() => "NaN".into(),
                    _ if number == 0.0 || (1e-7..1e21).contains(&number.abs()) => {
                        Self::from_valid_json(number.to_string())
                    }
                    _ => Self::from_valid_json(format!("{number:e}")),
                }
            }
        }
    )*};
}
floats!(f32 f64);

#[cfg(test)]
mod tests {
    use super::*;

    fn value(json: &str) -> Value<'_> {
        Value::parse(json).unwrap()
    }

    #[test]
    fn equal_numbers_have_one_canonical_form() {
        for (json, canonical) in
            [("7.0", "7"), ("0.70e1", "7"), ("-0", "0"), ("1E+3", "1000"), ("\"7.0\"", "7.0")]
        {
            assert_eq!(value(json).canonical(), canonical);
        }
    }

    #[test]
    fn integers_are_never_rounded() {
        assert_eq!(value("9007199254740993").get::<i64>().unwrap(), 9_007_199_254_740_993);
        assert_eq!(value("3.00").get::<u8>().unwrap(), 3);
        for json in ["3.5", "256", "\"3\"", "null"] {
            assert!(value(json).get::<u8>().is_err(), "{json}");
        }
        assert_eq!(value("null").get::<Option<u8>>().unwrap(), None);
    }

    #[test]
    fn floats_take_their_shortest_form() {
        assert_eq!(Value::from(1.5e10_f32).json(), "15000000000");
        assert_eq!(Value::from(0.1_f32).json(), "0.1");
        assert_eq!(Value::from(-2.5e-300).json(), "-2.5e-300");
        assert_eq!(Value::from(f64::NEG_INFINITY).json(), "\"-Infinity\"");
        assert!(Value::from(f64::NAN).get::<f64>().unwrap().is_nan());
    }
}
