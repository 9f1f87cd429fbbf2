//! Accepts connections on loopback, answers their calls, and injects the faults that a test asks
//! for.

mod database;
mod ddl;
mod dml;
mod logminer;
mod query;
mod redo;
mod render;
mod session;
mod table;
mod views;

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;

pub use self::database::{Database, Flavor};
pub use self::redo::Archive;
use self::session::Session;
use crate::wire::{self, Request, error};

pub const USER: &str = "CDC";
pub const PASSWORD: &str = "open sesame";

/// A round trip that is about to be answered.
pub struct Call<'c> {
    /// The statement. For a fetch it is the query being fetched, and for a login it is empty.
    pub sql: &'c str,
    /// How many fetches of that query have begun, including this one.
    pub fetches: usize,
}

pub enum Fault {
    /// The connection is cut.
    Drop,
    /// No answer ever comes.
    Hang,
    Error(i32),
}

type CallHook = Box<dyn FnMut(&mut Database, &Call) -> Option<Fault> + Send>;

struct ServerState {
    database: Mutex<Database>,
    hook: Mutex<CallHook>,
}

pub struct Server {
    address: SocketAddr,
    shared: Option<Arc<ServerState>>,
}

impl Server {
    pub fn start(database: Database) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(ServerState {
            database: Mutex::new(database),
            hook: Mutex::new(Box::new(|_, _| None)),
        });
        let (address, weak) = (listener.local_addr().unwrap(), Arc::downgrade(&shared));
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| weak.strong_count() > 0) {
                let weak = weak.clone();
                thread::spawn(move || serve(&stream, &weak));
            }
        });
        Self { address, shared: Some(shared) }
    }

    /// The value for the source's `connect` setting.
    pub fn connect(&self) -> String {
        format!("{}/DOUBLE", self.address)
    }

    pub fn database(&self) -> MutexGuard<'_, Database> {
        self.shared.as_ref().unwrap().database.lock().unwrap()
    }

    /// The hook runs before each call, and may change the database or make the call fail.
    pub fn on_call(
        &self,
        hook: impl FnMut(&mut Database, &Call) -> Option<Fault> + Send + 'static,
    ) {
        *self.shared.as_ref().unwrap().hook.lock().unwrap() = Box::new(hook);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Wakes the listener, which then sees that nothing is left to serve.
        self.shared = None;
        drop(TcpStream::connect(self.address));
    }
}

fn serve(mut stream: &TcpStream, shared: &Weak<ServerState>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let (mut session, mut sql, mut fetches) = (None::<Session>, String::new(), 0);
    loop {
        let (request, shared) = (wire::receive(stream).ok()?, shared.upgrade()?);
        match &request {
            Request::Execute { sql: text, .. } => (sql, fetches) = (text.clone(), 0),
            Request::Fetch { .. } => fetches += 1,
            Request::Login { .. } => {}
        }
        let mut hook = shared.hook.lock().ok()?;
        let mut database = shared.database.lock().ok()?;
        let fault = hook(&mut database, &Call { sql: &sql, fetches });
        drop(hook);
        let reply = match (fault, request, &mut session) {
            (Some(Fault::Drop), ..) => return None,
            (_, _, Some(session)) if session.restarts != database.restarts => return None,
            (Some(Fault::Hang), ..) => {
                drop(database);
                return stream.read(&mut [0]).ok().map(drop);
            }
            (Some(Fault::Error(code)), ..) => Err(error(code, "a fault that the test made")),
            (None, Request::Login { user, password }, session) => {
                Session::login(&mut database, &user, &password).map(|opened| {
                    *session = Some(opened);
                    wire::Answer::Done
                })
            }
            (None, Request::Execute { sql, binds }, Some(session)) => {
                session.execute(&mut database, &sql, binds)
            }
            (None, Request::Fetch { rows }, Some(session)) => Ok(session.fetch(rows)),
            (None, _, None) => Err(error(1012, "not logged on")),
        };
        drop(database);
        wire::send(stream, &reply).ok()?;
    }
}
