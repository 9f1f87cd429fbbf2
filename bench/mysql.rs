//! Starts MySQL servers, and runs statements on them through the `mysql` client.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::process::{Background, required_env};

const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Mysql {
    pub port: u16,
    _process: Option<(Background, TempDir)>,
}

impl Mysql {
    /// The server that `./dev` has started.
    pub fn shared() -> Result<Self> {
        let port = url::Url::parse(&required_env("CDC_TEST_MYSQL")?)?.port().context("no port")?;
        Ok(Self { port, _process: None })
    }

    /// Starts a private server with GTIDs, which syncs each commit as a server does by default.
    pub fn start() -> Result<Self> {
        let installed = Path::new(&required_env("CDC_TEST_SOURCES")?).join("mysql-8.4");
        // Not under TMPDIR, which may be too long for a socket's path.
        let folder = TempDir::with_prefix_in("cdc-run.", "/tmp")?;
        let copied =
            Command::new("cp").arg("-R").arg(installed.join("data")).arg(folder.path()).status()?;
        ensure!(copied.success(), "cannot copy {}", installed.display());
        let (path, port) =
            (folder.path().display(), TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
        let mut server = Command::new("setpriv");
        server.arg("--pdeathsig=KILL").arg(installed.join("server"));
        server.args([format!("--datadir={path}/data"), format!("--socket={path}/socket")]);
        server.args([format!("--port={port}"), format!("--server-id={port}")]);
        server.args(["--bind-address=127.0.0.1", "--gtid-mode=ON"]);
        server.args(["--enforce-gtid-consistency=ON", "--innodb-redo-log-capacity=100M"]);
        let child = server.stderr(File::create(folder.path().join("log"))?).spawn()?;
        let server = Self { port, _process: Some((Background(child), folder)) };
        server.wait_for("SELECT 1", "1").map(|()| server)
    }

    pub fn url(&self) -> String {
        format!("mysql://root@127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> Result<Command> {
        let mut client = Command::new(format!("{}/mysql", required_env("CDC_TEST_PROGRAMS")?));
        client.args(["--no-defaults", "--host=127.0.0.1", "--user=root", "--ssl-mode=DISABLED"]);
        client.args(["--batch", "--skip-column-names", &format!("--port={}", self.port)]);
        Ok(client)
    }

    pub fn query(&self, sql: &str) -> Result<String> {
        let output = self.client()?.arg("--execute").arg(sql).output()?;
        ensure!(output.status.success(), "{sql}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    /// Runs all scripts at once, each in a separate client, and returns the seconds that they took.
    pub fn run(&self, scripts: &[String], folder: &Path) -> Result<f64> {
        let path = |index: usize| folder.join(format!("{index}.sql"));
        (0..).zip(scripts).try_for_each(|(index, script)| fs::write(path(index), script))?;
        let began = Instant::now();
        let start = |index| {
            Ok(self.client()?.stdin(File::open(path(index))?).stdout(Stdio::null()).spawn()?)
        };
        for mut client in (0..scripts.len()).map(start).collect::<Result<Vec<_>>>()? {
            ensure!(client.wait()?.success(), "the mysql client has failed");
        }
        Ok(began.elapsed().as_secs_f64())
    }

    pub fn wait_for(&self, query: &str, answer: &str) -> Result<()> {
        let began = Instant::now();
        while !self.query(query).is_ok_and(|output| output == answer) {
            ensure!(began.elapsed() < TIMEOUT, "{query} has not given {answer}");
            thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }
}
