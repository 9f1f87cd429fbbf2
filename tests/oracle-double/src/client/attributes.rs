//! `OCIAttrGet` and `OCIAttrSet`. Numbers repeat between kinds of handle, and widths differ.

use super::pointer::Pointer;
use super::statement::{Buffer, Statement};
use super::{Handle, SUCCESS};
use crate::wire::Kind;

const STATEMENT: u32 = 4;
const BIND: u32 = 5;
const DEFINE: u32 = 6;
/// ODPI-C passes a column as a describe handle.
const PARAMETER: u32 = 7;
const AL32UTF8: u16 = 873;

#[unsafe(no_mangle)]
extern "C" fn OCIAttrGet(
    handle: Pointer,
    kind: u32,
    out: Pointer,
    size: Pointer<u32>,
    attribute: u32,
) -> i32 {
    let statement = || handle.cast::<Statement>().get();
    let column = || *handle.cast::<Kind>().get();
    match (kind, attribute) {
        // STMT_TYPE, BIND_COUNT, PARAM_COUNT and ROWS_FETCHED
        (STATEMENT, 24) => out.cast().put(statement().kind),
        (STATEMENT, 190) => out.cast().put(statement().placeholders.len() as u32),
        (STATEMENT, 18) => out.cast().put(statement().columns.len() as u32),
        (STATEMENT, 197) => out.cast().put(statement().fetched),
        // PARSE_ERROR_OFFSET and SQLFNCODE
        (STATEMENT, 129 | 10) => out.cast().put(0_u16),
        // STMT_IS_RETURNING and JSON_COL
        (STATEMENT, 218) | (PARAMETER, 534) => out.cast().put(0_u8),
        // NAME
        (PARAMETER, 4) => {
            out.cast().put(Pointer::to(b"C".as_ptr()));
            size.put(1);
        }
        // DATA_TYPE
        (PARAMETER, 2) => out.cast::<u16>().put(match column() {
            Kind::Text | Kind::NationalText => 1,
            Kind::Number => 2,
            Kind::Raw => 23,
            Kind::Clob => 112,
            Kind::Blob => 113,
        }),
        // DATA_SIZE, CHAR_SIZE, PRECISION, SCALE, IS_NULL and CHARSET_FORM
        (PARAMETER, 1 | 286) => out.cast().put(4000_u16),
        (PARAMETER, 5) => out.cast().put(0_i16),
        (PARAMETER, 6) => out.cast().put(-127_i8),
        (PARAMETER, 7) => out.cast().put(1_u8),
        (PARAMETER, 32) => out.cast().put(1 + u8::from(column() == Kind::NationalText)),
        // CHARSET_ID and NCHARSET_ID
        (_, 31 | 262) => out.cast().put(AL32UTF8),
        // ERROR_IS_RECOVERABLE, TRANSACTION_IN_PROGRESS and STMTCACHESIZE
        (_, 472 | 484 | 176) => out.cast().put(0_i32),
        // SERVER_STATUS and CALL_TIMEOUT
        (_, 143) => out.cast().put(1_u32),
        (_, 531) => out.cast().put(handle.cast::<Handle>().get().timeout_millis),
        other => panic!("the double has no attribute {other:?}"),
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIAttrSet(
    handle: Pointer<Handle>,
    kind: u32,
    value: Pointer<u8>,
    size: u32,
    attribute: u32,
) -> i32 {
    match (kind, attribute) {
        // CHARSET_FORM
        (BIND, 32) => handle.cast::<Buffer>().get().is_national = *value.get() == 2,
        (STATEMENT | BIND | DEFINE, _) => {}
        // SERVER, USERNAME, PASSWORD and CALL_TIMEOUT
        (_, 6) => handle.get().server = value.cast(),
        (_, 22) => handle.get().user = value.text(size),
        (_, 23) => handle.get().password = value.text(size),
        (_, 531) => handle.get().timeout_millis = *value.cast().get(),
        // SESSION, DRIVER_NAME and STMTCACHESIZE
        (_, 7 | 424 | 176) => {}
        other => panic!("the double has no attribute {other:?}"),
    }
    SUCCESS
}
