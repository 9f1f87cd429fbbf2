//! Implements the functions and operators that give NULL for any NULL argument.

use plugin_sdk::names::suggest;
use plugin_sdk::{Context, Decimal, Moment, Result, anyhow, bail};

use crate::datum::Category::{Date, Number, Text};
use crate::datum::{Category, Datum};

/// Gets as many arguments as its [`Function`] allows, of the right categories and none NULL.
pub type Apply = fn(&[Datum]) -> Result<Datum<'static>>;

pub struct Function {
    names: &'static [&'static str],
    pub parameters: &'static [Category],
    pub required: usize,
    pub returns: Category,
    pub apply: Apply,
}

const fn function(
    names: &'static [&'static str],
    parameters: &'static [Category],
    required: usize,
    returns: Category,
    apply: Apply,
) -> Function {
    Function { names, parameters, required, returns, apply }
}

const FUNCTIONS: &[Function] = &[
    function(&["+"], &[Number, Number], 2, Number, |a| arithmetic(a, |x, y| Some(x + y))),
    function(&["-"], &[Number, Number], 2, Number, |a| arithmetic(a, |x, y| Some(x - y))),
    function(&["*"], &[Number, Number], 2, Number, |a| arithmetic(a, |x, y| Some(x * y))),
    function(&["/"], &[Number, Number], 2, Number, |a| arithmetic(a, |x, y| x.checked_div(&y))),
    function(&["%", "MOD"], &[Number, Number], 2, Number, |a| {
        arithmetic(a, |x, y| x.checked_rem(&y))
    }),
    function(&["ABS"], &[Number], 1, Number, |a| Ok(Datum::Number(a[0].decimal()?.abs()))),
    function(&["FLOOR"], &[Number], 1, Number, |a| Ok(Datum::Number(a[0].decimal()?.floor()))),
    function(&["CEIL", "CEILING"], &[Number], 1, Number, |a| {
        Ok(Datum::Number(-(-a[0].decimal()?).floor()))
    }),
    function(&["ROUND"], &[Number, Number], 1, Number, round),
    function(&["TRUNCATE", "TRUNC"], &[Number, Number], 1, Number, truncate),
    function(&["||"], &[Text, Text], 2, Text, |a| {
        Ok((a[0].text().into_owned() + &a[1].text()).into())
    }),
    function(&["UPPER"], &[Text], 1, Text, |a| Ok(a[0].text().to_uppercase().into())),
    function(&["LOWER"], &[Text], 1, Text, |a| Ok(a[0].text().to_lowercase().into())),
    function(&["LENGTH", "CHAR_LENGTH", "CHARACTER_LENGTH"], &[Text], 1, Number, |a| {
        count(&a[0].text(), 0)
    }),
    function(&["TRIM"], &[Text, Text], 1, Text, |a| trim(a, true, true)),
    function(&["LTRIM"], &[Text, Text], 1, Text, |a| trim(a, true, false)),
    function(&["RTRIM"], &[Text, Text], 1, Text, |a| trim(a, false, true)),
    function(&["SUBSTR", "SUBSTRING"], &[Text, Number, Number], 2, Text, substring),
    function(&["LEFT"], &[Text, Number], 2, Text, |a| Ok(slice(&a[0], 0, a[1].integer()?))),
    function(&["RIGHT"], &[Text, Number], 2, Text, right),
    function(&["REPLACE"], &[Text, Text, Text], 3, Text, replace),
    function(&["INSTR"], &[Text, Text], 2, Number, position),
    function(&["YEAR"], &[Date], 1, Number, |a| part(a, |date| date.year)),
    function(&["MONTH"], &[Date], 1, Number, |a| part(a, |date| date.month.into())),
    function(&["DAY"], &[Date], 1, Number, |a| part(a, |date| date.day.into())),
    function(&["HOUR"], &[Date], 1, Number, |a| part(a, |date| date.hour.into())),
    function(&["MINUTE"], &[Date], 1, Number, |a| part(a, |date| date.minute.into())),
    function(&["SECOND"], &[Date], 1, Number, |a| part(a, |date| date.second.into())),
];

pub fn find(name: &str) -> Result<&'static Function> {
    FUNCTIONS.iter().find(|function| function.names.contains(&name)).ok_or_else(|| {
        let names = FUNCTIONS.iter().flat_map(|function| function.names);
        let words = names.filter(|name| name.starts_with(char::is_alphabetic));
        anyhow!("there is no function {name}{}", suggest(name, words))
    })
}

fn arithmetic(
    a: &[Datum],
    apply: fn(Decimal, Decimal) -> Option<Decimal>,
) -> Result<Datum<'static>> {
    Ok(Datum::Number(apply(a[0].decimal()?, a[1].decimal()?).context("division by zero")?))
}

fn round(a: &[Datum]) -> Result<Datum<'static>> {
    let places = a.get(1).map_or(Ok(0), Datum::integer)?.clamp(-1000, 1000);
    Ok(Datum::Number(a[0].decimal()?.round(places.try_into()?)))
}

fn truncate(a: &[Datum]) -> Result<Datum<'static>> {
    let places = a.get(1).map_or(Ok(0), Datum::integer)?.clamp(-1000, 1000);
    let (number, unit) = (a[0].decimal()?, format!("1e{}", -places).parse()?);
    let rest = number.checked_rem(&unit).context("division by zero")?;
    Ok(Datum::Number((number - rest).round(places.try_into()?)))
}

fn count(text: &str, plus: i64) -> Result<Datum<'static>> {
    Ok(Datum::Int(i64::try_from(text.chars().count())? + plus))
}

fn trim(a: &[Datum], start: bool, end: bool) -> Result<Datum<'static>> {
    let (text, unwanted) = (a[0].text(), a.get(1).map_or(" ".into(), Datum::text));
    let unwanted = |c: char| unwanted.contains(c);
    let text = if start { text.trim_start_matches(unwanted) } else { &text };
    Ok(if end { text.trim_end_matches(unwanted) } else { text }.to_owned().into())
}

/// Counts from 1, or from the end if the start is negative.
fn substring(a: &[Datum]) -> Result<Datum<'static>> {
    let skipped = match a[1].integer()? {
        start @ 0.. => start.max(1) - 1,
        from_end => i64::try_from(a[0].text().chars().count())? + from_end,
    };
    let length = a.get(2).map_or(Ok(i64::MAX), Datum::integer)?;
    Ok(slice(&a[0], skipped, if skipped < 0 { 0 } else { length }))
}

fn right(a: &[Datum]) -> Result<Datum<'static>> {
    let length = a[1].integer()?.max(0);
    Ok(slice(&a[0], i64::try_from(a[0].text().chars().count())? - length, length))
}

fn slice(text: &Datum, skipped: i64, length: i64) -> Datum<'static> {
    let size = |number: i64| usize::try_from(number.max(0)).unwrap_or(usize::MAX);
    text.text().chars().skip(size(skipped)).take(size(length)).collect::<String>().into()
}

fn replace(a: &[Datum]) -> Result<Datum<'static>> {
    let (text, old) = (a[0].text(), a[1].text());
    Ok(if old.is_empty() { text.into_owned() } else { text.replace(&*old, &a[2].text()) }.into())
}

fn position(a: &[Datum]) -> Result<Datum<'static>> {
    let text = a[0].text();
    text.find(&*a[1].text()).map_or(Ok(Datum::Int(0)), |at| count(&text[..at], 1))
}

fn part(a: &[Datum], pick: fn(&Moment) -> i16) -> Result<Datum<'static>> {
    match &a[0] {
        Datum::Date(date) => Ok(Datum::Int(pick(date).into())),
        _ => bail!("the argument is not a date"),
    }
}
