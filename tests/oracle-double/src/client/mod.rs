//! The functions of OCI that ODPI-C calls, as release 19 has them.
#![expect(unsafe_code, reason = "it is a C library")]

mod attributes;
mod pointer;
mod statement;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use self::pointer::Pointer;
use crate::wire::{self, Error, Reply, Request, error};

const SUCCESS: i32 = 0;

/// Serves as the environment, error, server, session and service handle.
#[derive(Default)]
struct Handle {
    error: Option<Error>,
    /// `OCIBreak` takes it from another thread.
    stream: Mutex<Option<Arc<TcpStream>>>,
    user: String,
    password: String,
    server: Pointer<Handle>,
    timeout_millis: u32,
}

impl Handle {
    /// On a service handle.
    fn call(&self, request: &Request) -> Reply {
        let server = self.server.shared();
        let stream = server.stream.lock().unwrap().clone();
        let stream = &*stream.ok_or(error(3114, "not connected to ORACLE"))?;
        let timeout =
            (self.timeout_millis > 0).then(|| Duration::from_millis(self.timeout_millis.into()));
        stream.set_read_timeout(timeout).unwrap();
        wire::send(stream, request).and_then(|()| wire::receive(stream)).unwrap_or_else(|fault| {
            let was_broken = server.stream.lock().unwrap().take().is_none();
            Err(match fault.kind() {
                _ if was_broken => error(1013, "user requested cancel of current operation"),
                ErrorKind::WouldBlock => error(3156, "OCI call timed out"),
                _ => error(3113, "end-of-file on communication channel"),
            })
        })
    }
}

/// Leaves an error in its handle.
fn status(errors: Pointer<Handle>, outcome: Result<i32, Error>) -> i32 {
    outcome.unwrap_or_else(|error| {
        errors.get().error = Some(error);
        -1
    })
}

thread_local! {
    static THREAD_VALUES: RefCell<HashMap<usize, usize>> = RefCell::default();
}

#[unsafe(no_mangle)]
extern "C" fn OCIClientVersion(
    major: Pointer<i32>,
    minor: Pointer<i32>,
    update: Pointer<i32>,
    patch: Pointer<i32>,
    port: Pointer<i32>,
) {
    major.put(19);
    [minor, update, patch, port].into_iter().for_each(|part| part.put(0));
}

#[unsafe(no_mangle)]
extern "C" fn OCIThreadProcessInit() {}

#[unsafe(no_mangle)]
extern "C" fn OCIEnvNlsCreate(environment: Pointer<Pointer<Handle>>) -> i32 {
    environment.put(Pointer::boxed(Handle::default()));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIHandleAlloc(_: Pointer, handle: Pointer<Pointer<Handle>>) -> i32 {
    OCIEnvNlsCreate(handle)
}

#[unsafe(no_mangle)]
extern "C" fn OCIHandleFree(handle: Pointer<Handle>) -> i32 {
    handle.free();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIThreadKeyInit(_: Pointer, _: Pointer, key: Pointer<usize>) -> i32 {
    static KEYS: AtomicUsize = AtomicUsize::new(1);
    key.put(KEYS.fetch_add(1, Ordering::Relaxed));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIThreadKeyGet(_: Pointer, _: Pointer, key: usize, value: Pointer<usize>) -> i32 {
    value.put(THREAD_VALUES.with_borrow(|values| values.get(&key).copied().unwrap_or(0)));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIThreadKeySet(_: Pointer, _: Pointer, key: usize, value: usize) -> i32 {
    THREAD_VALUES.with_borrow_mut(|values| values.insert(key, value));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCINlsNumericInfoGet(
    _: Pointer,
    _: Pointer,
    bytes_per_character: Pointer<i32>,
) -> i32 {
    bytes_per_character.put(4);
    SUCCESS
}

/// It takes `127.0.0.1:PORT/SERVICE`, and goes nowhere but to loopback.
#[unsafe(no_mangle)]
extern "C" fn OCIServerAttach(
    server: Pointer<Handle>,
    errors: Pointer<Handle>,
    address: Pointer<u8>,
    length: u32,
) -> i32 {
    let attach = || {
        let address = address
            .text(length)
            .split_once('/')
            .and_then(|(address, _)| address.parse::<SocketAddr>().ok());
        let address = address.filter(|address| address.ip().is_loopback());
        let address = address
            .ok_or(error(12154, "TNS:could not resolve the connect identifier specified"))?;
        let stream = TcpStream::connect(address).map_err(|_| error(12541, "TNS:no listener"))?;
        stream.set_nodelay(true).unwrap();
        *server.get().stream.lock().unwrap() = Some(Arc::new(stream));
        Ok(SUCCESS)
    };
    status(errors, attach())
}

#[unsafe(no_mangle)]
extern "C" fn OCISessionBegin(
    service: Pointer<Handle>,
    errors: Pointer<Handle>,
    session: Pointer<Handle>,
) -> i32 {
    let Handle { user, password, .. } = session.get();
    let login = Request::Login { user: user.clone(), password: password.clone() };
    status(errors, service.shared().call(&login).map(|_| SUCCESS))
}

/// Ends a running call. Unlike Oracle's, it ends the connection too.
#[unsafe(no_mangle)]
extern "C" fn OCIBreak(service: Pointer<Handle>) -> i32 {
    if let Some(stream) = service.shared().server.shared().stream.lock().unwrap().take() {
        _ = stream.shutdown(Shutdown::Both);
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn OCIErrorGet(
    errors: Pointer<Handle>,
    _: u32,
    _: Pointer,
    number: Pointer<i32>,
    buffer: Pointer<u8>,
    size: u32,
) -> i32 {
    let Error { code, text } = errors.get().error.as_ref().unwrap();
    let mut message = format!("ORA-{code:05}: {text}\n").into_bytes();
    message.truncate(size as usize - 1);
    message.push(0);
    number.put(*code);
    buffer.bytes(message.len()).copy_from_slice(&message);
    SUCCESS
}

macro_rules! succeed {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            SUCCESS
        }
    )*};
}

succeed!(OCISessionEnd, OCIServerDetach, OCITransRollback, OCIThreadKeyDestroy, OCIDescriptorFree);
