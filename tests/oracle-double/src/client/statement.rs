//! Prepare, bind, execute, define and fetch.

use std::collections::BTreeMap;

use super::pointer::Pointer;
use super::{Handle, SUCCESS, status};
use crate::number;
use crate::tokens::tokens;
use crate::wire::{Answer, Cell, Error, Kind, Request, error};

const NO_DATA: i32 = 100;
/// A length byte, then a NUMBER.
const VARNUM: u16 = 6;

pub struct Statement {
    service: Pointer<Handle>,
    sql: String,
    pub kind: u16,
    pub placeholders: Vec<String>,
    binds: BTreeMap<String, Box<Buffer>>,
    pub columns: Vec<Kind>,
    defines: BTreeMap<u32, Box<Buffer>>,
    pub fetched: u32,
}

/// Asks the caller for room for the next piece of a LOB.
type MoreRoom = extern "C" fn(
    Pointer,
    Pointer<Buffer>,
    u32,
    &mut Pointer<u8>,
    &mut Pointer<u32>,
    &mut u8,
    &mut Pointer<i16>,
    &mut Pointer,
) -> i32;

/// The caller's arrays for one value or column.
#[derive(Default)]
pub struct Buffer {
    values: Pointer<u8>,
    width: usize,
    form: u16,
    nulls: Pointer<i16>,
    lengths: Pointer<u32>,
    codes: Pointer<u16>,
    pub is_national: bool,
    in_pieces: Option<(Pointer, MoreRoom)>,
}

impl Buffer {
    fn read(&self) -> Cell {
        if *self.nulls.get() < 0 {
            return Cell::Null;
        }
        if self.form == VARNUM {
            let bytes = self.values.at(1).bytes((*self.values.get()).into());
            return Cell::Value(Kind::Number, number::decode(bytes).into());
        }
        let kind = if self.is_national { Kind::NationalText } else { Kind::Text };
        Cell::Value(kind, self.values.bytes(*self.lengths.get() as usize).into())
    }

    fn write(&self, row: usize, cell: &Cell) {
        let bytes = match cell {
            Cell::Value(Kind::Number, digits) if self.form == VARNUM => {
                let bytes = number::encode(str::from_utf8(digits).unwrap());
                &[&[bytes.len() as u8], &bytes[..]].concat()
            }
            Cell::Value(_, bytes) => &bytes[..],
            Cell::Null => &[],
        };
        // An empty LOB that is fetched whole reads as NULL.
        let null = -i16::from(bytes.is_empty());
        let Some((context, more_room)) = self.in_pieces else {
            self.values.at(row * self.width).bytes(self.width)[..bytes.len()]
                .copy_from_slice(bytes);
            self.nulls.at(row).put(null);
            self.lengths.at(row).put(bytes.len() as u32);
            self.codes.at(row).put(0);
            return;
        };
        let mut rest = Some(bytes);
        while let Some(bytes) = rest {
            let (mut room, mut length, mut nulls, mut codes) = Default::default();
            more_room(
                context,
                Pointer::to(self),
                row as u32,
                &mut room,
                &mut length,
                &mut 0,
                &mut nulls,
                &mut codes,
            );
            let (piece, later) = bytes.split_at(bytes.len().min(*length.get() as usize));
            room.bytes(piece.len()).copy_from_slice(piece);
            length.put(piece.len() as u32);
            nulls.put(null);
            rest = Some(later).filter(|later| !later.is_empty());
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn OCIStmtPrepare2(
    service: Pointer<Handle>,
    out: Pointer<Pointer<Statement>>,
    _: Pointer,
    text: Pointer<u8>,
    length: u32,
) -> i32 {
    let sql = text.text(length);
    let tokens = tokens(&sql);
    let mut placeholders: Vec<String> =
        tokens.iter().filter_map(|token| token.strip_prefix(':')).map(str::to_owned).collect();
    placeholders.sort();
    placeholders.dedup();
    let kind = match &*tokens[0] {
        "SELECT" => 1,
        "ALTER" => 7,
        "BEGIN" => 8,
        other => panic!("a source has no reason to run {other}"),
    };
    let (binds, columns, defines) = Default::default();
    out.put(Pointer::boxed(Statement {
        service,
        sql,
        kind,
        placeholders,
        binds,
        columns,
        defines,
        fetched: 0,
    }));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIStmtRelease(statement: Pointer<Statement>) -> i32 {
    statement.free();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIStmtGetBindInfo(
    statement: Pointer<Statement>,
    _: Pointer,
    room: u32,
    start: u32,
    found: Pointer<i32>,
    names: Pointer<Pointer<u8>>,
    lengths: Pointer<u8>,
    _: Pointer,
    _: Pointer,
    duplicates: Pointer<u8>,
) -> i32 {
    let all = &statement.get().placeholders;
    let rest = &all[start as usize - 1..];
    for (index, name) in rest.iter().take(room as usize).enumerate() {
        names.at(index).put(Pointer::to(name.as_ptr()));
        lengths.at(index).put(name.len() as u8);
        duplicates.at(index).put(0);
    }
    found.put(all.len() as i32 * if rest.len() > room as usize { -1 } else { 1 });
    if all.is_empty() { NO_DATA } else { SUCCESS }
}

#[unsafe(no_mangle)]
extern "C" fn OCIBindByName2(
    statement: Pointer<Statement>,
    out: Pointer<Pointer<Buffer>>,
    errors: Pointer<Handle>,
    name: Pointer<u8>,
    length: u32,
    values: Pointer<u8>,
    width: usize,
    form: u16,
    nulls: Pointer<i16>,
    lengths: Pointer<u32>,
) -> i32 {
    let (statement, name) = (statement.get(), name.text(length).to_uppercase());
    if !statement.placeholders.contains(&name) {
        return status(errors, Err(error(1036, "illegal variable name/number")));
    }
    let buffer = Box::new(Buffer { values, width, form, nulls, lengths, ..Buffer::default() });
    out.put(Pointer::to(&*buffer));
    statement.binds.insert(name, buffer);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIStmtExecute(
    _: Pointer,
    statement: Pointer<Statement>,
    errors: Pointer<Handle>,
) -> i32 {
    let Statement { service, sql, placeholders, binds, columns, .. } = statement.get();
    if binds.len() != placeholders.len() {
        return status(errors, Err(error(1008, "not all variables bound")));
    }
    let binds = binds.iter().map(|(name, buffer)| (format!(":{name}"), buffer.read())).collect();
    let executed =
        service.shared().call(&Request::Execute { sql: sql.clone(), binds }).map(|answer| {
            if let Answer::Columns(kinds) = answer {
                *columns = kinds;
            }
            SUCCESS
        });
    status(errors, executed)
}

#[unsafe(no_mangle)]
extern "C" fn OCIParamGet(
    statement: Pointer<Statement>,
    _: u32,
    _: Pointer,
    out: Pointer<Pointer<Kind>>,
    position: u32,
) -> i32 {
    out.put(Pointer::to(&statement.get().columns[position as usize - 1]));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIDefineByPos2(
    statement: Pointer<Statement>,
    out: Pointer<Pointer<Buffer>>,
    _: Pointer,
    position: u32,
    values: Pointer<u8>,
    width: usize,
    form: u16,
    nulls: Pointer<i16>,
    lengths: Pointer<u32>,
    codes: Pointer<u16>,
) -> i32 {
    let buffer =
        Box::new(Buffer { values, width, form, nulls, lengths, codes, ..Buffer::default() });
    out.put(Pointer::to(&*buffer));
    statement.get().defines.insert(position, buffer);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIDefineDynamic(
    buffer: Pointer<Buffer>,
    _: Pointer,
    context: Pointer,
    more_room: MoreRoom,
) -> i32 {
    buffer.get().in_pieces = Some((context, more_room));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIStmtFetch2(
    statement: Pointer<Statement>,
    errors: Pointer<Handle>,
    wanted: u32,
) -> i32 {
    let fetch = |statement: &mut Statement| -> Result<i32, Error> {
        let Answer::Rows(rows) =
            statement.service.shared().call(&Request::Fetch { rows: wanted as usize })?
        else {
            panic!("a fetch got no rows");
        };
        for (index, row) in rows.iter().enumerate() {
            statement
                .defines
                .values()
                .zip(row)
                .for_each(|(buffer, cell)| buffer.write(index, cell));
        }
        statement.fetched = rows.len() as u32;
        Ok(if statement.fetched < wanted { NO_DATA } else { SUCCESS })
    };
    status(errors, fetch(statement.get()))
}
