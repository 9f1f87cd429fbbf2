//! Handles what differs on Amazon RDS and Aurora, which have no `SET GLOBAL` and purge the binlog
//! themselves.

use anyhow::Result;
use cdc_mysql_client as mysql_client;
use mysql_async::Row;

use super::{Server, Session, field};

pub const SHOW_RETENTION: &str = "mysql.rds_show_configuration";
const RETENTION: &str = "binlog retention hours";
const PROCEDURE_DENIED: u16 = 1370;

/// How long a server keeps a binlog file.
#[derive(Clone, Copy)]
pub enum Retention {
    Forever,
    Seconds(i64),
    /// The user may not ask.
    Unknown,
}

impl Retention {
    pub fn seconds(self) -> Option<i64> {
        match self {
            Self::Seconds(seconds) => Some(seconds),
            Self::Forever | Self::Unknown => None,
        }
    }
}

impl Server {
    pub fn is_aurora(&self) -> bool {
        !self.variable("aurora_version").is_empty()
    }

    /// True for Aurora too.
    pub fn is_rds(&self) -> bool {
        self.is_aurora() || self.variable("basedir").contains("/rdsdbbin/")
    }

    /// Aurora's enhanced binlog orders commits whatever the variable says.
    pub fn orders_commits(&self) -> bool {
        self.variable("binlog_order_commits") != "OFF"
            || ["ON", "1"].contains(&self.variable("aurora_enhanced_binlog"))
    }

    pub fn retention(&self, session: &mut Session) -> Result<Retention> {
        if !self.is_rds() {
            let purges = self.variable("binlog_expire_logs_auto_purge") != "OFF";
            let seconds = self.variable("binlog_expire_logs_seconds").parse().ok();
            let days =
                self.variable("expire_logs_days").parse().ok().map(|days: i64| days * 86_400);
            let seconds = seconds.into_iter().chain(days).find(|seconds| *seconds > 0 && purges);
            return Ok(seconds.map_or(Retention::Forever, Retention::Seconds));
        }
        let settings = match session.rows::<Row>(&format!("CALL {SHOW_RETENTION}")) {
            Err(error) if mysql_client::error_code(&error) == Some(PROCEDURE_DENIED) => {
                return Ok(Retention::Unknown);
            }
            settings => settings?,
        };
        let is_retention =
            |row: &&Row| field::<String>(row, "name").is_ok_and(|name| name == RETENTION);
        let Some(setting) = settings.iter().find(is_retention) else {
            return Ok(Retention::Unknown);
        };
        // With NULL, the default, a file may go at any moment.
        let hours: Option<i64> = field(setting, "value")?;
        Ok(Retention::Seconds(hours.unwrap_or(0).saturating_mul(3600)))
    }

    /// The statement that has the binlog kept for a week, which is the most that RDS allows.
    pub fn extend_retention_statement(&self) -> String {
        match self.is_rds() {
            true => format!("CALL mysql.rds_set_configuration('{RETENTION}', 168);"),
            false if self.variable("binlog_expire_logs_seconds").is_empty() => {
                self.set_variable_statement("expire_logs_days", "7")
            }
            false => self.set_variable_statement("binlog_expire_logs_seconds", "604800"),
        }
    }

    /// The statement with which an administrator sets a variable permanently.
    pub fn set_variable_statement(&self, name: &str, value: &str) -> String {
        match (self.is_rds(), self.is_mariadb || self.release < (8, 0)) {
            (true, _) => self.config_snippet(&format!("{name} = {value}")),
            (_, true) => format!("SET GLOBAL {name} = {value}; -- and in my.cnf"),
            _ => format!("SET PERSIST {name} = {value};"),
        }
    }

    /// Says where these lines of settings belong.
    pub fn config_snippet(&self, lines: &str) -> String {
        match self.is_rds() {
            true => {
                format!("# In its parameter group:\n{}", lines.replace("gtid_mode", "gtid-mode"))
            }
            false => format!("[mysqld]\n{lines}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auroras_enhanced_binlog_orders_commits_whatever_the_variable_says() {
        let mut server = Server::stub(false);
        server.variables.insert("binlog_order_commits".into(), "OFF".into());
        assert!(!server.orders_commits());
        server.variables.insert("aurora_enhanced_binlog".into(), "ON".into());
        assert!(server.orders_commits());
    }
}
