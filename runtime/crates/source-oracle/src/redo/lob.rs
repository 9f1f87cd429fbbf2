//! Parses the PL/SQL that writes LOBs, XML documents and strings of more than 4,000 bytes.

use std::borrow::Cow;

use anyhow::{Context, Result};

use super::scanner::{Scanner, hex_bytes};
use super::{Literal, Pairs};

/// Names a column of one row.
#[derive(Debug, PartialEq)]
pub struct Locator<'a> {
    pub column: &'a str,
    pub row: Pairs<'a>,
}

/// Offsets count from 1, in characters or bytes.
#[derive(Debug)]
pub enum Call<'a> {
    Select(Locator<'a>),
    Write { binary: bool, length: usize, offset: usize, data: Literal<'a> },
    Trim { length: usize },
    Erase { length: usize, offset: usize },
}

/// Reads a whole `DECLARE … END;` block, or any run of its statements.
pub fn calls(sql: &str) -> Result<Vec<Call<'_>>> {
    let mut scanner = Scanner::new(sql);
    if scanner.take_word("DECLARE") {
        skip_declarations(&mut scanner)?;
    }
    let (mut calls, mut variable) = (Vec::new(), None);
    while !scanner.rest().is_empty() {
        if scanner.take_word("select") {
            calls.push(Call::Select(select(&mut scanner)?));
        } else if scanner.take_word("dbms_lob") {
            calls.push(call(&mut scanner, variable.take())?);
        } else if !scanner.take_word("END") {
            scanner.word();
            scanner.require(":=")?;
            variable = Some(scanner.literal()?);
        }
        scanner.take(";");
    }
    Ok(calls)
}

fn skip_declarations(scanner: &mut Scanner) -> Result<()> {
    while !scanner.take_word("BEGIN") {
        let end = scanner.rest().find(';').ok_or_else(|| scanner.expected("BEGIN"))?;
        scanner.advance(end + 1);
    }
    Ok(())
}

fn select<'a>(scanner: &mut Scanner<'a>) -> Result<Locator<'a>> {
    let column = scanner.column()?;
    if scanner.take_word("into") {
        scanner.word();
    }
    scanner.require_word("from")?;
    scanner.table()?;
    let row = scanner.conditions()?;
    if scanner.take_word("for") {
        scanner.require_word("update")?;
    }
    Ok(Locator { column, row })
}

/// `variable` is the value of the assignment before the call.
fn call<'a>(scanner: &mut Scanner<'a>, variable: Option<Literal<'a>>) -> Result<Call<'a>> {
    scanner.require(".")?;
    let name = scanner.word().to_ascii_lowercase();
    scanner.require("(")?;
    let binary = scanner.word() == "loc_b";
    let mut number = || {
        scanner.require(",")?;
        match &variable {
            Some(Literal::Text(length)) if scanner.take_word("e_len") => Ok(length.parse()?),
            _ => scanner.number(),
        }
    };
    let call = match name.as_str() {
        "trim" => Call::Trim { length: number()? },
        "erase" => Call::Erase { length: number()?, offset: number()? },
        "write" => {
            let (length, offset) = (number()?, number()?);
            scanner.require(",")?;
            scanner.word();
            Call::Write {
                binary,
                length,
                offset,
                data: variable.context("a LOB write has no data")?,
            }
        }
        _ => return Err(scanner.expected("write, trim or erase")),
    };
    scanner.require(")").map(|()| call)
}

/// Reads `XML DOC BEGIN: select …`, or an UPDATE that sets one column to a bind variable.
pub fn document_locator(sql: &str) -> Result<Locator<'_>> {
    let mut scanner = Scanner::new(sql);
    scanner.take("XML DOC BEGIN:");
    let locator = if scanner.take_word("select") {
        select(&mut scanner)?
    } else {
        scanner.require_word("update")?;
        scanner.table()?;
        scanner.require_word("set")?;
        let column = scanner.column()?;
        scanner.require("=")?;
        let wrapped = scanner.take_word("XMLType") && scanner.take("(");
        scanner.require(":")?;
        if scanner.word().is_empty() {
            scanner.quoted_name()?;
        }
        if wrapped {
            scanner.require(")")?;
        }
        Locator { column, row: scanner.conditions()? }
    };
    scanner.end().map(|()| locator)
}

/// The UPDATE that the first row of a long string holds as `Stmt := '…'`.
pub fn long_string_statement(sql: &str) -> Result<Cow<'_, str>> {
    let (_, rest) =
        sql.split_once("Stmt :=").context("the start of a long string has no statement")?;
    Scanner::new(rest).string()
}

/// The next piece of a long string. It is unknown if an apostrophe is ambiguous.
pub fn long_string_piece(sql: &str) -> Result<Literal<'_>> {
    let (_, rest) = sql.split_once(":=").context("a piece of a long string has no data")?;
    let mut scanner = Scanner::new(rest);
    let data = scanner.literal()?;
    // Anything else would be the rest of a string with an unescaped apostrophe.
    Ok(if scanner.rest().is_empty() || scanner.take(";") { data } else { Literal::Unknown })
}

/// The next piece of an XML document. It is unknown if an apostrophe is ambiguous.
pub fn xml_piece(sql: &str) -> Result<Literal<'_>> {
    let Some(value) = sql.strip_prefix("XML_REDO :=").map(str::trim_start) else {
        return Ok(Literal::Text(sql.into()));
    };
    if let Some(digits) = value.strip_prefix("HEXTORAW('") {
        let digits = digits.split(['\'', ')', ':']).next().unwrap_or_default();
        return hex_bytes(digits).map(Literal::Bytes);
    }
    if value.starts_with("NULL") {
        return Ok(Literal::Null);
    }
    let parts = value.strip_prefix('\'').and_then(|text| text.rsplit_once('\''));
    let (text, tail) = parts.context("a piece of XML is not in quotes")?;
    // Only the length after the text says whether its apostrophes were doubled.
    let length = tail.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok();
    let fits = |text: &str| length == Some(text.len()) || length == Some(text.chars().count());
    let undoubled = text.replace("''", "'");
    Ok(match (fits(text), fits(&undoubled)) {
        _ if undoubled == text => Literal::Text(text.into()),
        (true, false) => Literal::Text(text.into()),
        (false, true) => Literal::Text(undoubled.into()),
        _ => Literal::Unknown,
    })
}
