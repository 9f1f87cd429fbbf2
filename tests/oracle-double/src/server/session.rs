//! Holds one connection's settings and executes its statements. A session may only read and mine.

use std::collections::{BTreeMap, VecDeque};

use super::database::PDB;
use super::logminer::LogMiner;
use super::{Database, Flavor, PASSWORD, USER, query};
use crate::tokens::{split, tokens, unquote};
use crate::wire::{Answer, Cell, Error, Reply, error};

/// The settings under which times are printed whole.
const FORMATS: [(&str, &str); 4] = [
    ("NLS_DATE_FORMAT", "SYYYY-MM-DD HH24:MI:SS"),
    ("NLS_TIMESTAMP_FORMAT", "SYYYY-MM-DD HH24:MI:SS.FF9"),
    ("NLS_TIMESTAMP_TZ_FORMAT", "SYYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM"),
    ("TIME_ZONE", "+00:00"),
];

#[derive(Default)]
pub struct Session {
    pub restarts: u32,
    pub in_pdb: bool,
    pub logminer: LogMiner,
    settings: BTreeMap<String, String>,
    rows: VecDeque<Vec<Cell>>,
}

impl Session {
    pub fn login(database: &mut Database, user: &str, password: &str) -> Result<Self, Error> {
        database.logins += 1;
        if !user.eq_ignore_ascii_case(USER) || password != PASSWORD {
            return Err(error(1017, "invalid username/password; logon denied"));
        }
        let in_pdb = matches!(database.flavor, Flavor::Pdb | Flavor::Rds);
        Ok(Self { restarts: database.restarts, in_pdb, ..Self::default() })
    }

    pub fn has_formats(&self) -> bool {
        FORMATS
            .iter()
            .all(|(name, value)| self.settings.get(*name).is_some_and(|current| current == value))
    }

    pub fn execute(
        &mut self,
        database: &mut Database,
        sql: &str,
        binds: Vec<(String, Cell)>,
    ) -> Reply {
        let (tokens, binds) = (tokens(sql), BTreeMap::from_iter(binds));
        let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
        match &tokens[..] {
            ["SELECT", ..] => {
                let kinds;
                // Reading the SCN usually advances it.
                database.scn += u64::from(tokens.contains(&"CURRENT_SCN") && !database.shares_scns);
                database.seen_scn = database.scn;
                (kinds, self.rows) = query::run(self, database, &tokens, &binds)?;
                return Ok(Answer::Columns(kinds));
            }
            ["ALTER", "SESSION", "SET", "CONTAINER", "=", name] if unquote(name) == PDB => {
                self.in_pdb = true
            }
            ["ALTER", "SESSION", "SET", "CONTAINER", ..] => {
                return Err(error(65011, "Pluggable database does not exist."));
            }
            ["ALTER", "SESSION", "SET", pairs @ ..] => {
                self.settings
                    .extend(pairs.chunks(3).map(|pair| (pair[0].into(), unquote(pair[2]))));
            }
            ["BEGIN", "SYS", ".", "DBMS_LOGMNR", ".", call @ .., ";", "END", ";"] => {
                self.mine(database, call, &binds)?
            }
            _ => return Err(error(1031, "insufficient privileges")),
        }
        Ok(Answer::Done)
    }

    pub fn fetch(&mut self, rows: usize) -> Answer {
        Answer::Rows(self.rows.drain(..rows.min(self.rows.len())).collect())
    }

    fn mine(
        &mut self,
        database: &Database,
        call: &[&str],
        binds: &BTreeMap<String, Cell>,
    ) -> Result<(), Error> {
        if database.denied.contains("DBMS_LOGMNR") {
            return Err(error(
                6550,
                "line 1, column 7:\nPLS-00201: identifier 'SYS.DBMS_LOGMNR' must be declared",
            ));
        }
        let arguments = split(call.get(2..call.len() - 1).unwrap_or_default(), ",");
        let argument = |name: &str| {
            let token = arguments
                .iter()
                .find(|argument| argument.starts_with(&[name, "=>"]))
                .unwrap()
                .last()
                .unwrap();
            match binds.get(*token) {
                Some(Cell::Value(_, bytes)) => String::from_utf8(bytes.clone()).unwrap(),
                _ => (*token).to_owned(),
            }
        };
        let number = |name: &str| argument(name).parse().unwrap();
        match call[0] {
            "ADD_LOGFILE" if self.in_pdb => {
                Err(error(65040, "operation not allowed from within a pluggable database"))
            }
            "ADD_LOGFILE" => {
                if argument("OPTIONS") == "NEW" {
                    self.logminer = LogMiner::default();
                }
                self.logminer.add_file(database, &argument("LOGFILENAME"))
            }
            "START_LOGMNR" => self.logminer.start(
                database,
                (number("STARTSCN"), number("ENDSCN")),
                number("OPTIONS"),
                self.in_pdb,
            ),
            "END_LOGMNR" => self.logminer.end(),
            other => Err(error(6550, format!("PLS-00302: component '{other}' must be declared"))),
        }
    }
}
