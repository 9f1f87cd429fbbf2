//! Gives a test an Oracle database: the double, or a private schema on the `CDC_TEST_ORACLE`
//! server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::env;
use std::os::unix::fs::symlink;
use std::sync::MutexGuard;

use oracle::Connection;
use oracle_double::{Call, Database, Fault, Flavor, PASSWORD, Server as DoubleServer, USER};

use super::{Job, unique_name};

/// The scenarios write times in these formats.
const FORMATS: &str = "ALTER SESSION SET NLS_DATE_FORMAT = 'SYYYY-MM-DD HH24:MI:SS' \
    NLS_TIMESTAMP_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9' \
    NLS_TIMESTAMP_TZ_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM'";

pub enum Oracle {
    Double(DoubleServer),
    Real(RealOracle),
}

pub struct RealOracle {
    /// A DBA's user, password and address.
    login: [String; 3],
    schema: String,
    sessions: RefCell<BTreeMap<u32, Connection>>,
}

impl Oracle {
    /// Uses the real server if there is one, for a scenario that must pass on any Oracle.
    pub fn any() -> Self {
        let Ok(login) = env::var("CDC_TEST_ORACLE") else { return Self::double(Flavor::Pdb, 1) };
        let parts = login.rsplit_once('@').and_then(|(who, at)| Some((who.split_once('/')?, at)));
        let ((user, password), at) =
            parts.unwrap_or_else(|| panic!("CDC_TEST_ORACLE is USER/PASSWORD@ADDRESS"));
        let (login, schema) =
            ([user, password, at].map(str::to_owned), unique_name().to_uppercase());
        let create = format!("CREATE USER {schema} NO AUTHENTICATION QUOTA UNLIMITED ON USERS");
        Connection::connect(user, password, at).unwrap().execute(&create, &[]).unwrap();
        Self::Real(RealOracle { login, schema, sessions: RefCell::default() })
    }

    pub fn double(flavor: Flavor, threads: u64) -> Self {
        Self::Double(DoubleServer::start(Database::new(flavor, threads)))
    }

    /// A double with an empty table `T`, whose only column is its key `ID`.
    pub fn with_table(flavor: Flavor, threads: u64) -> Self {
        let oracle = Self::double(flavor, threads);
        oracle.create("T", "ID NUMBER(9) PRIMARY KEY");
        oracle
    }

    pub fn database(&self) -> MutexGuard<'_, Database> {
        self.server().database()
    }

    pub fn on_call(
        &self,
        hook: impl FnMut(&mut Database, &Call) -> Option<Fault> + Send + 'static,
    ) {
        self.server().on_call(hook);
    }

    /// Creates a table with the grants and supplemental logging that capture needs.
    pub fn create(&self, table: &str, columns: &str) {
        self.on(0, &format!("CREATE TABLE {table} ({columns})"));
        if let Self::Real(_) = self {
            self.on(0, &format!("GRANT SELECT, FLASHBACK ON {table} TO {USER}"));
        }
        self.on(0, &format!("ALTER TABLE {table} ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS"));
    }

    /// Runs statements, and commits them.
    #[track_caller]
    pub fn run(&self, statements: &str) {
        self.on(0, &format!("{statements}; COMMIT"));
    }

    /// Runs statements in the session with this number, and does not commit them.
    #[track_caller]
    pub fn on(&self, session: u32, statements: &str) {
        for statement in statements.split("; ").map(str::trim) {
            let outcome = match self {
                Self::Double(server) => server.database().run(session, statement),
                Self::Real(real) => {
                    real.with(session, |connection| connection.execute(statement, &[]).map(drop))
                }
            };
            assert_eq!(outcome, Ok(()), "{statement}");
        }
    }

    pub fn scn(&self) -> u64 {
        match self {
            Self::Double(server) => server.database().scn,
            Self::Real(real) => real
                .with(0, |connection| {
                    connection.query_row_as("SELECT CURRENT_SCN FROM V$DATABASE", &[])
                })
                .unwrap(),
        }
    }

    /// `tables` are patterns within the test's schema. `rest` is more of the source's keys, and then
    /// the other sections.
    pub fn job(&self, tables: &[&str], rest: &str) -> Job {
        let (connect, schema, pdb) = match self {
            Self::Real(real) => (real.login[2].clone(), &*real.schema, ""),
            Self::Double(server) if server.database().flavor == Flavor::Root => {
                (server.connect(), "shop", "pdb = \"shoppdb\"\n")
            }
            Self::Double(server) => (server.connect(), "shop", ""),
        };
        let qualified = |name: &&str| {
            name.strip_prefix('!')
                .map_or(format!("{schema}.{name}"), |excluded| format!("!{schema}.{excluded}"))
        };
        let tables: Vec<String> = tables.iter().map(qualified).collect();
        self.with_client_library(Job::from_file(format!(
            "[source]\ntype = \"oracle\"\nconnect = \"{connect}\"\n{pdb}user = \"{USER}\"\n\
             password = \"{PASSWORD}\"\ntables = {tables:?}\n{rest}"
        )))
    }

    /// Lets the job find the client library.
    pub fn with_client_library(&self, job: Job) -> Job {
        let Self::Double(server) = self else {
            return job.set("LD_LIBRARY_PATH", &env::var("LD_LIBRARY_PATH").unwrap_or_default());
        };
        symlink(oracle_double::library(), job.path("libclntsh.so")).unwrap();
        let folder = job.path("");
        let job = job.set("LD_LIBRARY_PATH", folder.to_str().unwrap());
        job.set("ORACLE_CONNECT", &server.connect())
            .set("ORACLE_USER", USER)
            .set("ORACLE_PASSWORD", PASSWORD)
    }

    fn server(&self) -> &DoubleServer {
        let Self::Double(server) = self else { panic!("only the double can do that") };
        server
    }
}

impl RealOracle {
    fn with<T>(
        &self,
        session: u32,
        work: impl FnOnce(&Connection) -> oracle::Result<T>,
    ) -> Result<T, String> {
        let connect = || {
            let [user, password, at] = &self.login;
            let connection = Connection::connect(user, password, at).unwrap();
            connection
                .execute(&format!("ALTER SESSION SET CURRENT_SCHEMA = {}", self.schema), &[])
                .unwrap();
            connection.execute(FORMATS, &[]).unwrap();
            connection
        };
        work(self.sessions.borrow_mut().entry(session).or_insert_with(connect))
            .map_err(|error| error.to_string())
    }
}

impl Drop for RealOracle {
    fn drop(&mut self) {
        self.sessions.get_mut().clear();
        drop(self.with(0, |connection| {
            connection.execute(&format!("DROP USER {} CASCADE", self.schema), &[]).map(drop)
        }));
    }
}
