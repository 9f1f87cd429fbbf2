//! Finds out what kind of database a connection leads to.

use anyhow::{Result, bail};

use super::connection::{Incarnation, OracleConnection};
use super::errors::has_code;
use crate::capture;
use crate::capture::CaptureHeader;

#[derive(Clone, PartialEq)]
pub enum Container {
    /// Release 11, which has no containers and no LOGMINING grant.
    Before12,
    NonCdb,
    /// The root, with the PDB that is captured.
    Root(String),
    Pdb(String),
}

pub struct Server {
    pub container: Container,
    /// The user's name as the database spells it.
    pub user: String,
    pub is_rds: bool,
}

/// What a position and the decoding of values depend on.
pub struct Database {
    pub incarnation: Incarnation,
    /// The DBID, and the PDB's if there is one.
    pub identity: String,
    pub header: CaptureHeader,
}

impl Server {
    /// Needs no grant. `pdb` is the pipeline's. The inner error is a fault of the pipeline file.
    pub fn read(connection: &OracleConnection, pdb: Option<&str>) -> Result<Result<Self>> {
        let container = connection.row::<(u32, String)>(
            "SELECT SYS_CONTEXT('USERENV', 'CON_ID'), SYS_CONTEXT('USERENV', 'CON_NAME') FROM DUAL",
        );
        let container = match container {
            Err(error) if has_code(&error, &[2003]) => None,
            container => Some(container?),
        };
        let user = connection.row("SELECT USER FROM DUAL")?;
        let rds: u32 =
            connection.row("SELECT COUNT(*) FROM ALL_USERS WHERE USERNAME = 'RDSADMIN'")?;
        Ok(choose(container, pdb).map(|container| Self { container, user, is_rds: rds > 0 }))
    }

    pub fn has_pdb(&self) -> bool {
        matches!(self.container, Container::Root(_) | Container::Pdb(_))
    }

    /// The PDB that other sessions must move into.
    pub fn tenant(&self) -> Option<&str> {
        if let Container::Root(pdb) = &self.container { Some(pdb) } else { None }
    }

    /// `connection` is inside the captured container.
    pub fn database(&self, connection: &OracleConnection) -> Result<Database> {
        let incarnation = connection.incarnation(self.has_pdb())?;
        let (mut name, db_time_zone, server_time_zone): (String, _, _) = connection
            .row("SELECT NAME, DBTIMEZONE, TO_CHAR(SYSTIMESTAMP, 'TZH:TZM') FROM V$DATABASE")?;
        let mut identity = format!("the Oracle database with DBID {}", incarnation.dbid);
        if let Container::Root(pdb) | Container::Pdb(pdb) = &self.container {
            let id: u64 = connection.row("SELECT SYS_CONTEXT('USERENV', 'CON_DBID') FROM DUAL")?;
            identity = format!("the PDB with DBID {id} in {identity}");
            name.clone_from(pdb);
        }
        let parameter = |name: &str| {
            connection.row(&*format!(
                "SELECT VALUE FROM NLS_DATABASE_PARAMETERS WHERE PARAMETER = '{name}'"
            ))
        };
        let header = CaptureHeader {
            version: Some(capture::VERSION),
            db: Some(name),
            server_time_zone,
            db_time_zone,
            characterset: parameter("NLS_CHARACTERSET")?,
            nchar_characterset: parameter("NLS_NCHAR_CHARACTERSET")?,
        };
        Ok(Database { incarnation, identity, header })
    }
}

fn choose(found: Option<(u32, String)>, pdb: Option<&str>) -> Result<Container> {
    Ok(match (found, pdb) {
        (None, None) => Container::Before12,
        (Some((0, _)), None) => Container::NonCdb,
        (None | Some((0, _)), Some(_)) => {
            bail!("this database has no PDBs; remove the source's `pdb`")
        }
        (Some((1, _)), Some(pdb)) => Container::Root(pdb.into()),
        (Some((1, _)), None) => bail!(
            "`connect` leads to the root of a container database. Give the source a `pdb`, or \
             connect to the PDB's own service"
        ),
        (Some((_, name)), Some(pdb)) if name != pdb => {
            bail!("`connect` leads into the PDB {name}, and `pdb` names {pdb}; change one of them")
        }
        (Some((_, name)), _) => Container::Pdb(name),
    })
}
