//! Provides WASI stubs for components whose language needs them. Each result is built from the
//! function's type, so it reveals nothing of the host: lists are empty, clocks and random bytes are
//! zero, and every call that can fail does. Only stdout and stderr work, and go to the log.

use wasmtime::component::types::{ComponentInstance, ComponentItem};
use wasmtime::component::{Linker, Resource, ResourceType, Type, Val};
use wasmtime::{Result, StoreContextMut, bail, ensure, format_err};

use crate::sandbox::{Level, Sandbox};

/// Each handle takes a little of the host's memory.
const MAX_HANDLES: u32 = 10_000;
/// The most bytes in one result or one line.
const CHUNK_BYTES: u64 = 4096;
const RECENT_OUTPUT_BYTES: usize = 1500;

type Context<'s> = StoreContextMut<'s, Sandbox>;

/// What every handle stands for.
struct StubResource;

#[derive(Default)]
pub struct Wasi {
    handles: u32,
    line: Vec<u8>,
    /// The end of what the call printed, which is where a runtime says why it traps.
    pub recent_output: String,
}

pub fn define(
    linker: &mut Linker<Sandbox>,
    name: &str,
    interface: &ComponentInstance,
) -> Result<()> {
    let engine = linker.engine().clone();
    let mut instance = linker.instance(name)?;
    for (name, item) in interface.exports(&engine) {
        let function = name.to_owned();
        match item.ty {
            ComponentItem::Resource(_) => {
                instance.resource(name, ResourceType::host::<StubResource>(), |mut store, _| {
                    store.data_mut().wasi.handles = store.data().wasi.handles.saturating_sub(1);
                    Ok(())
                })?;
            }
            ComponentItem::ComponentFunc(_) => {
                instance.func_new(name, move |mut store, signature, arguments, results| {
                    arguments.iter().try_for_each(|argument| release(&mut store, argument))?;
                    ensure!(!function.starts_with("exit"), "it exited");
                    for (result, kind) in results.iter_mut().zip(signature.results()) {
                        *result = stub_result(&mut store, &function, arguments, &kind)?;
                    }
                    Ok(())
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn release(store: &mut Context, argument: &Val) -> Result<()> {
    match argument {
        Val::Resource(handle) => handle.resource_drop(store),
        Val::List(items) => items.iter().try_for_each(|item| release(store, item)),
        _ => Ok(()),
    }
}

fn stub_result(store: &mut Context, function: &str, arguments: &[Val], kind: &Type) -> Result<Val> {
    let method = function.strip_prefix("[method]output-stream.");
    Ok(match (method.unwrap_or(function), arguments) {
        ("check-write", _) => Val::Result(Ok(Some(Box::new(Val::U64(CHUNK_BYTES))))),
        ("flush" | "blocking-flush", _) => Val::Result(Ok(None)),
        ("write" | "blocking-write-and-flush", [_, Val::List(bytes)]) => {
            let bytes =
                bytes.iter().filter_map(|item| if let Val::U8(b) = item { Some(*b) } else { None });
            bytes.for_each(|byte| print(store.data_mut(), byte));
            Val::Result(Ok(None))
        }
        ("get-random-bytes" | "get-insecure-random-bytes", [Val::U64(count)]) => {
            ensure!(*count <= CHUNK_BYTES, "it asked for {count} random bytes, and there are none");
            Val::List((0..*count).map(|_| Val::U8(0)).collect())
        }
        // Nothing is ever waited for, as a wait could outlast the deadline.
        ("[method]pollable.ready", _) => Val::Bool(true),
        ("poll", [Val::List(all)]) => {
            Val::List((0..).zip(all).map(|(at, _)| Val::U32(at)).collect())
        }
        _ => empty_value(store, kind)
            .map_err(|error| format_err!("it called {function}: {error}"))?,
    })
}

fn empty_value(store: &mut Context, kind: &Type) -> Result<Val> {
    Ok(match kind {
        Type::Bool => Val::Bool(false),
        Type::U8 => Val::U8(0),
        Type::U16 => Val::U16(0),
        Type::U32 => Val::U32(0),
        Type::U64 => Val::U64(0),
        Type::S64 => Val::S64(0),
        Type::String => Val::String(String::new()),
        Type::List(_) => Val::List(Vec::new()),
        Type::Option(_) => Val::Option(None),
        Type::Flags(_) => Val::Flags(Vec::new()),
        Type::Enum(cases) => Val::Enum(cases.names().next().unwrap_or_default().into()),
        Type::Variant(cases) if let Some(bare) = cases.cases().find(|case| case.ty.is_none()) => {
            Val::Variant(bare.name.into(), None)
        }
        Type::Result(result) => {
            let error = result.err().map(|kind| empty_value(store, &kind)).transpose()?;
            Val::Result(Err(error.map(Box::new)))
        }
        Type::Tuple(tuple) => {
            Val::Tuple(tuple.types().map(|kind| empty_value(store, &kind)).collect::<Result<_>>()?)
        }
        Type::Record(record) => {
            let fields = record
                .fields()
                .map(|field| Ok((field.name.into(), empty_value(store, &field.ty)?)));
            Val::Record(fields.collect::<Result<_>>()?)
        }
        Type::Own(_) => {
            store.data_mut().wasi.handles += 1;
            ensure!(store.data().wasi.handles <= MAX_HANDLES, "it holds {MAX_HANDLES} handles");
            Val::Resource(Resource::<StubResource>::new_own(0).try_into_resource_any(store)?)
        }
        _ => bail!("cdc-run does not offer that"),
    })
}

fn print(sandbox: &mut Sandbox, byte: u8) {
    let Sandbox { wasi: Wasi { line, recent_output, .. }, log, .. } = sandbox;
    line.push(byte);
    if byte != b'\n' && (line.len() as u64) < CHUNK_BYTES {
        return;
    }
    let text = String::from_utf8_lossy(line);
    log.iter_mut().for_each(|log| log.write(Level::Info, &text));
    recent_output.extend([text.trim(), " "]);
    let older = recent_output.len().saturating_sub(RECENT_OUTPUT_BYTES);
    recent_output.drain(..recent_output.floor_char_boundary(older));
    line.clear();
}
