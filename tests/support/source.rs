//! Starts a MySQL server to capture from, with a database `shop` and a user that has only the
//! documented grants.

use std::ops::Deref;

use super::{Job, Mysql, MysqlServer, PRINT, Release};

pub const USER: &str = "cdc:s3cret";

/// Dereferences to root's session in `shop`, which runs the test's statements.
pub struct MysqlSource {
    session: Mysql,
    pub server: MysqlServer,
}

/// Turns a function of a [`Release`] into one test for each named release, or for all. Those after a
/// `;` run only with `--include-ignored`, which keeps CI within its hour.
macro_rules! on_releases {
    ($test:ident) => {
        crate::support::on_releases!($test: Mysql9, Mariadb, Default57, Default84; Mysql80, Mysql84);
    };
    ($test:ident: $($release:ident),+ $(; $($further:ident),+)?) => {
        #[expect(non_snake_case, reason = "a test has its release's name")]
        mod $test {
            $(
                #[test]
                fn $release() {
                    super::$test(crate::support::Release::$release);
                }
            )+
            $($(
                #[test]
                #[ignore = "other releases stand for it"]
                fn $further() {
                    super::$test(crate::support::Release::$further);
                }
            )+)?
        }
    };
}
pub(crate) use on_releases;

impl MysqlSource {
    pub fn new(release: Release) -> Self {
        Self::with(release, &[])
    }

    pub fn with(release: Release, options: &[&str]) -> Self {
        let server = MysqlServer::start(release, options);
        let session = Mysql::connect(&server.url("root")).unwrap();
        session.run(
            "CREATE USER cdc@'127.0.0.1' IDENTIFIED BY 's3cret'; \
             GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO cdc@'127.0.0.1'; \
             GRANT SELECT ON shop.* TO cdc@'127.0.0.1'; CREATE DATABASE shop; USE shop",
        );
        if release.is_mariadb() {
            session.run("GRANT SLAVE MONITOR ON *.* TO cdc@'127.0.0.1'");
        }
        Self { session, server }
    }

    pub fn is_mariadb(&self) -> bool {
        self.server.release.is_mariadb()
    }

    pub fn another_session(&self) -> Mysql {
        let session = Mysql::connect(&self.server.url("root")).unwrap();
        session.run("USE shop");
        session
    }

    /// Stops the server with `KILL` or `TERM`, and starts it again.
    pub fn restart(&mut self, signal: &str, more_options: &[&str]) {
        self.server.stop(signal);
        self.server.start_again(more_options);
        self.session = self.another_session();
    }

    /// A pipeline for all of `shop`. `rest` may begin with more keys for the source.
    pub fn job(&self, rest: &str) -> Job {
        let url = self.server.url(USER);
        Job::from_file(format!(
            "[source]\ntype = \"mysql\"\nurl = \"{url}\"\ntables = [\"shop.*\"]\n{rest}"
        ))
    }

    /// A pipeline that shows each change once, and has run up to now.
    pub fn watch(&self) -> Job {
        let job = self.job(&format!("start = \"latest\"\n{PRINT}"));
        job.once().prints(&[]);
        job
    }

    /// A pipeline into a new database, which has run up to now.
    pub fn mirror(&self, keys: &str) -> (Job, Mysql) {
        let target = Mysql::new();
        let job = self.job(&format!("{keys}\n{}", target.sink("")));
        job.once().succeeds();
        (job, target)
    }

    /// Asserts that the target has the source's rows, in the columns that the source has.
    #[track_caller]
    pub fn assert_equals(&self, target: &Mysql, tables: &[&str]) {
        for table in tables {
            let columns = self.columns(table);
            let names =
                columns.iter().map(|column| format!("`{}`", column.split(' ').next().unwrap()));
            let query = format!("SELECT {} FROM `{table}`", names.collect::<Vec<_>>().join(", "));
            assert_same_rows(table, self.rows(&query), target.rows(&query));
        }
    }

    /// The end of the binlog, as a file and a position.
    pub fn end_of_log(&self) -> (String, u64) {
        let last = self.rows("SHOW BINARY LOGS").pop().unwrap();
        let parts: Vec<_> = last.split('|').collect();
        (parts[0].into(), parts[1].parse().unwrap())
    }

    pub fn gtids(&self) -> String {
        let variable = if self.is_mariadb() { "gtid_binlog_pos" } else { "gtid_executed" };
        self.rows(&format!("SELECT @@GLOBAL.{variable}")).remove(0)
    }

    /// Begins a new binlog file, and deletes the others.
    pub fn purge(&self) {
        self.run("FLUSH BINARY LOGS");
        self.purge_before(&self.end_of_log().0);
    }

    pub fn purge_before(&self, file: &str) {
        // A file stays while a connection that has ended still has it open.
        super::wait_until("the binlog is purged", || {
            self.run(&format!("PURGE BINARY LOGS TO '{file}'"));
            self.rows("SHOW BINARY LOGS")[0].starts_with(file)
        });
    }
}

impl Deref for MysqlSource {
    type Target = Mysql;

    fn deref(&self) -> &Mysql {
        &self.session
    }
}

/// Compares rows in any order, and shows only the first few that differ.
#[track_caller]
pub fn assert_same_rows(what: &str, mut expected: Vec<String>, mut found: Vec<String>) {
    expected.sort();
    found.sort();
    let only = |these: &[String], others: &[String]| {
        let missing = these.iter().filter(|row| others.binary_search(row).is_err());
        missing.take(5).map(|row| row.chars().take(400).collect()).collect::<Vec<String>>()
    };
    assert!(
        expected == found,
        "{what} has {} rows for {}; it lacks {:#?}, and has wrongly {:#?}",
        found.len(),
        expected.len(),
        only(&expected, &found),
        only(&found, &expected)
    );
}
