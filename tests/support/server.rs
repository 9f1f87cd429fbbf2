//! Starts a private MySQL or MariaDB server, which a test may stop, kill and misconfigure.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use tempfile::TempDir;

use super::{Mysql, required_env, wait_until};

const OPTIONS: [&str; 9] = [
    "--bind-address=127.0.0.1",
    "--log-bin=binlog",
    "--relay-log=relay",
    "--binlog-format=ROW",
    "--performance-schema=OFF",
    // Tests kill the process and not the machine, so what it has written is safe.
    "--innodb-flush-log-at-trx-commit=2",
    "--innodb-doublewrite=0",
    // Smaller buffers halve the time that a start takes.
    "--innodb-buffer-pool-size=32M",
    "--innodb-log-buffer-size=4M",
];
const TUNED_OPTIONS: [&str; 3] =
    ["--sync-binlog=1", "--loose-binlog-row-metadata=FULL", "--character-set-server=utf8mb4"];

/// The first five have GTIDs and, where there is such a setting, full metadata. The others have a
/// row binlog, and are otherwise as they are installed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    Mysql57,
    Mysql80,
    Mysql84,
    Mysql9,
    Mariadb,
    Default57,
    Default84,
    DefaultMariadb,
}

impl Release {
    pub fn is_mariadb(self) -> bool {
        matches!(self, Self::Mariadb | Self::DefaultMariadb)
    }

    pub fn is_57(self) -> bool {
        matches!(self, Self::Mysql57 | Self::Default57)
    }

    pub fn is_default(self) -> bool {
        matches!(self, Self::Default57 | Self::Default84 | Self::DefaultMariadb)
    }
}

pub struct MysqlServer {
    pub release: Release,
    pub port: u16,
    options: Vec<String>,
    child: Option<Child>,
    folder: TempDir,
}

impl MysqlServer {
    pub fn start(release: Release, options: &[&str]) -> Self {
        // Not under TMPDIR, which may be too long for a socket's path.
        let folder = TempDir::with_prefix_in("cdc-run.", "/tmp").unwrap();
        let mut copy = Command::new("cp");
        copy.arg("-R").arg(installed(release).join("data")).arg(folder.path());
        assert!(copy.status().unwrap().success());
        let mut all = vec![format!("--server-id={}", fastrand::u32(1..1 << 30))];
        if !release.is_default() {
            all.extend(TUNED_OPTIONS.map(String::from));
        }
        if !release.is_default() && !release.is_mariadb() {
            all.extend(["--gtid-mode=ON".into(), "--enforce-gtid-consistency=ON".into()]);
        }
        all.extend(OPTIONS.iter().chain(options).map(ToString::to_string));
        let mut server = Self { release, port: 0, options: all, child: None, folder };
        // Another process may take the port first.
        let is_up = (0..5).any(|_| {
            server.port = free_port();
            server.launch()
        });
        assert!(is_up, "{}", server.log());
        server
    }

    pub fn url(&self, user: &str) -> String {
        format!("mysql://{user}@127.0.0.1:{}", self.port)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn signal(&self, name: &str) {
        super::signal(self.child.as_ref().unwrap(), name);
    }

    /// Stops the server with `KILL` or `TERM`.
    pub fn stop(&mut self, signal: &str) {
        self.signal(signal);
        self.child.take().unwrap().wait().unwrap();
    }

    pub fn start_again(&mut self, more_options: &[&str]) {
        self.options.extend(more_options.iter().map(ToString::to_string));
        assert!(self.launch(), "{}", self.log());
    }

    fn launch(&mut self) -> bool {
        let log = File::create(self.path("log")).unwrap();
        // The server ignores Ctrl-C, and would outlive the test.
        let mut child = Command::new("setpriv")
            .arg("--pdeathsig=KILL")
            .arg(installed(self.release).join("server"))
            .arg(format!("--datadir={}", self.path("data").display()))
            .arg(format!("--socket={}", self.path("socket").display()))
            .arg(format!("--tmpdir={}", self.folder.path().display()))
            .arg(format!("--port={}", self.port))
            .args(&self.options)
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        wait_until("the server starts", || {
            child.try_wait().unwrap().is_some()
                || (self.log().contains("ready for connections")
                    && Mysql::connect(&self.url("root")).is_ok())
        });
        self.child = child.try_wait().unwrap().is_none().then_some(child);
        self.child.is_some()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }
}

impl Drop for MysqlServer {
    fn drop(&mut self) {
        if self.child.is_some() {
            self.stop("KILL");
        }
    }
}

fn installed(release: Release) -> PathBuf {
    Path::new(&required_env("CDC_TEST_SOURCES")).join(match release {
        Release::Mysql57 | Release::Default57 => "mysql-5.7",
        Release::Mysql80 => "mysql-8.0",
        Release::Mysql84 | Release::Default84 => "mysql-8.4",
        Release::Mysql9 => "mysql-9",
        Release::Mariadb | Release::DefaultMariadb => "mariadb",
    })
}

/// Picks a port below the kernel's ephemeral range, so that no client takes it during a restart.
pub fn free_port() -> u16 {
    let ports = std::iter::repeat_with(|| fastrand::u16(10_000..20_000));
    ports.into_iter().find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
