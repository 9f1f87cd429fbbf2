//! Checks the database's settings and the user's grants, and gives the statement that fixes each
//! problem.

use anyhow::Result;
use cdc_core::findings::Findings;

use super::connection::OracleConnection;
use super::errors::{has_code, short_message};
use super::server::{Container, Server};
use super::sql::quote;

const VIEWS: [&str; 9] = [
    "V$DATABASE",
    "V$THREAD",
    "V$LOG",
    "V$LOGFILE",
    "V$ARCHIVED_LOG",
    "V$ARCHIVE_DEST_STATUS",
    "V$LOGMNR_CONTENTS",
    "V$LOGMNR_LOGS",
    "GV$TRANSACTION",
];
/// The errors of a missing grant: no such object (or one that is not visible), no privilege, no
/// such package.
pub const NOT_GRANTED: [u32; 5] = [942, 1031, 1435, 6550, 41900];

impl Server {
    /// A statement that gives the user a right on an object of SYS.
    fn grant_on_sys(&self, right: &str, object: &str) -> String {
        let user = self.user.replace('\'', "''");
        match self.is_rds {
            true => format!(
                "EXEC rdsadmin.rdsadmin_util.grant_sys_object('{object}', '{user}', '{right}');"
            ),
            false => self.grant(&format!("{right} ON SYS.{object}")),
        }
    }

    fn grant(&self, what: &str) -> String {
        let scope = if self.tenant().is_some() { " CONTAINER = ALL" } else { "" };
        format!("GRANT {what} TO {}{scope};", quote(&self.user))
    }

    /// Says whether every required view can be read.
    pub fn check_views(
        &self,
        connection: &OracleConnection,
        findings: &mut Findings,
    ) -> Result<bool> {
        let mut fixes = Vec::new();
        for view in VIEWS.into_iter().chain(self.has_pdb().then_some("V$PDB_INCARNATION")) {
            match connection.rows::<u8>(&*format!("SELECT 1 FROM {view} WHERE 1 = 0")) {
                Err(error) if has_code(&error, &NOT_GRANTED) => {
                    fixes.push(self.grant_on_sys("SELECT", &view.replace('$', "_$")));
                }
                // LogMiner is not started yet.
                Err(error) if !has_code(&error, &[1306]) => return Err(error),
                _ => {}
            }
        }
        if !fixes.is_empty() {
            findings.fault(format!("{} cannot read some V$ views", self.user), &fixes.join("\n"));
        }
        Ok(fixes.is_empty())
    }

    pub fn mining_not_granted(&self, error: &anyhow::Error, findings: &mut Findings) {
        let is_old = self.container == Container::Before12;
        let right = self.grant(if is_old { "SELECT ANY TRANSACTION" } else { "LOGMINING" });
        let mut fixes = vec![right, self.grant_on_sys("EXECUTE", "DBMS_LOGMNR")];
        fixes.extend(
            (!matches!(self.container, Container::Pdb(_)))
                .then(|| self.grant("EXECUTE_CATALOG_ROLE")),
        );
        findings.fault(
            format!("{} may not mine: {}", self.user, short_message(error)),
            &fixes.join("\n"),
        );
    }

    /// Says whether a trial of LogMiner makes sense.
    pub fn check_database(
        &self,
        connection: &OracleConnection,
        findings: &mut Findings,
    ) -> Result<bool> {
        let (open_mode, log_mode, minimal, forced): (String, String, String, String) = connection
            .row(
            "SELECT OPEN_MODE, LOG_MODE, SUPPLEMENTAL_LOG_DATA_MIN, FORCE_LOGGING FROM V$DATABASE",
        )?;
        let destinations: u32 = connection.row(
            "SELECT COUNT(*) FROM V$ARCHIVE_DEST_STATUS WHERE STATUS = 'VALID' AND TYPE = 'LOCAL'",
        )?;
        let faults = findings.faults().count();
        let in_root = if self.has_pdb() && !self.is_rds { "-- In CDB$ROOT\n" } else { "" };
        let fix = |self_managed: &str, rds: &str| {
            format!("{in_root}{}", if self.is_rds { rds } else { self_managed })
        };
        if open_mode != "READ WRITE" {
            findings.fault(format!("the database is {open_mode}; connect to the primary"), "");
        }
        if log_mode != "ARCHIVELOG" {
            let restart = "SHUTDOWN IMMEDIATE\nSTARTUP MOUNT\nALTER DATABASE ARCHIVELOG;\nALTER DATABASE OPEN;";
            let backups = "-- Turn on the instance's automated backups";
            findings.fault("the database does not archive its logs", &fix(restart, backups));
        } else if destinations == 0 && !matches!(self.container, Container::Pdb(_)) {
            let set = "ALTER SYSTEM SET LOG_ARCHIVE_DEST_1 = 'LOCATION=USE_DB_RECOVERY_FILE_DEST';";
            findings.fault("there is no valid local archive destination", &fix(set, ""));
        } else {
            findings.passed("the database archives its logs");
        }
        if minimal == "NO" {
            let rds = "EXEC rdsadmin.rdsadmin_util.alter_supplemental_logging('ADD');";
            let alter = "ALTER DATABASE ADD SUPPLEMENTAL LOG DATA;";
            findings.fault("minimal supplemental logging is off", &fix(alter, rds));
        } else {
            findings.passed("minimal supplemental logging is on");
        }
        // The two STANDBY NOLOGGING modes leave loads out of the redo too.
        if forced != "YES" {
            findings.warning(
                "logging is not forced, so a load that is marked UNRECOVERABLE would be missed",
                &fix(
                    "ALTER DATABASE FORCE LOGGING;",
                    "EXEC rdsadmin.rdsadmin_util.force_logging(TRUE);",
                ),
            );
        }
        Ok(findings.faults().count() == faults)
    }

    pub fn retention_fix(&self) -> &'static str {
        match self.is_rds {
            true => {
                "EXEC rdsadmin.rdsadmin_util.set_configuration('archivelog retention hours', '24');\nCOMMIT;"
            }
            false => "-- In RMAN, delete only: ARCHIVELOG ALL COMPLETED BEFORE 'SYSDATE - 1'",
        }
    }
}
