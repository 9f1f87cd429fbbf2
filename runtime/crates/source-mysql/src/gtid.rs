//! Parses and tracks GTID sets, which say what transactions have been read, for MySQL and MariaDB.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use mysql_async::Sid;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Clone, Debug, PartialEq)]
pub enum Gtid {
    Mysql(GtidSource, u64),
    Mariadb { domain: u32, server: u32, number: u64 },
}

/// A server's UUID, and a tag that may be empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GtidSource(pub Uuid, pub String);

/// A set is stored in the server's text form. At most one of its two fields has entries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GtidSet {
    /// MySQL's: the first and last numbers of intervals, in order and apart. Gaps are never closed.
    intervals: BTreeMap<GtidSource, Vec<(u64, u64)>>,
    /// MariaDB's: the latest server and number in each domain.
    latest: BTreeMap<u32, (u32, u64)>,
}

impl GtidSet {
    pub fn add(&mut self, gtid: &Gtid) {
        match gtid {
            Gtid::Mysql(source, number) => self.add_interval(source, (*number, *number)),
            Gtid::Mariadb { domain, server, number } => {
                self.latest.insert(*domain, (*server, *number));
            }
        }
    }

    pub fn add_interval(&mut self, source: &GtidSource, (mut first, mut last): (u64, u64)) {
        let all = self.intervals.entry(source.clone()).or_default();
        let start = all.partition_point(|interval| interval.1.saturating_add(1) < first);
        let end = all.partition_point(|interval| interval.0 <= last.saturating_add(1));
        for joined in all.drain(start..end.max(start)) {
            (first, last) = (first.min(joined.0), last.max(joined.1));
        }
        all.insert(start, (first, last));
    }

    /// MariaDB's numbers need not rise, so only its server can tell.
    pub fn definitely_contains(&self, gtid: &Gtid) -> bool {
        let Gtid::Mysql(source, number) = gtid else { return false };
        let mut intervals = self.intervals.get(source).into_iter().flatten();
        intervals.any(|(first, last)| (first..=last).contains(&number))
    }

    pub fn matches_flavor(&self, is_mariadb: bool) -> bool {
        if is_mariadb { self.intervals.is_empty() } else { self.latest.is_empty() }
    }

    pub fn sids(&self) -> Result<Vec<Sid<'static>>> {
        Ok(self.parts().map(|part| part.parse()).collect::<Result<_, _>>()?)
    }

    fn parts(&self) -> impl Iterator<Item = String> {
        let mysql = self.intervals.iter().map(|(source, intervals)| {
            intervals.iter().fold(source.to_string(), |text, (first, last)| match first == last {
                true => format!("{text}:{first}"),
                false => format!("{text}:{first}-{last}"),
            })
        });
        let mariadb = self.latest.iter();
        mysql.chain(mariadb.map(|(domain, (server, number))| format!("{domain}-{server}-{number}")))
    }

    fn add_part(&mut self, part: &str) -> Option<()> {
        let Some((uuid, rest)) = part.split_once(':') else {
            let (domain, (server, number)) = part
                .split_once('-')
                .and_then(|(domain, rest)| Some((domain, rest.split_once('-')?)))?;
            let latest = (server.parse().ok()?, number.parse().ok()?);
            return self.latest.insert(domain.parse().ok()?, latest).is_none().then_some(());
        };
        let (mut source, mut has_interval) =
            (GtidSource(uuid.trim().parse().ok()?, String::new()), false);
        for item in rest.split(':').map(str::trim) {
            has_interval = item.starts_with(|c: char| c.is_ascii_digit());
            if !has_interval {
                let is_tag = item.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
                (is_tag && (1..=32).contains(&item.len())).then_some(())?;
                source.1 = item.to_lowercase();
                continue;
            }
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (0 < first && first <= last && last < i64::MAX.unsigned_abs()).then_some(())?;
            self.add_interval(&source, (first, last));
        }
        has_interval.then_some(())
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = Self::default();
        // The `mysql` client's batch mode prints a line feed like this.
        let text = text.replace("\\n", "");
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            set.add_part(part).with_context(|| format!("`{part}` is no part of a GTID set"))?;
        }
        ensure!(
            set.matches_flavor(true) || set.matches_flavor(false),
            "it mixes MySQL's GTIDs with MariaDB's"
        );
        Ok(set)
    }
}

impl TryFrom<String> for GtidSet {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts().collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for GtidSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.0, if self.1.is_empty() { "" } else { ":" }, self.1)
    }
}

impl fmt::Display for Gtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mysql(source, number) => write!(f, "{source}:{number}"),
            Self::Mariadb { domain, server, number } => write!(f, "{domain}-{server}-{number}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const A: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn sets_are_read_as_people_paste_them() {
        let pasted = format!(" {}:42-45:1-40:Tag:7,\\n\n{A}:46 ", A.to_uppercase());
        let set: GtidSet = pasted.parse().unwrap();
        assert_eq!(set.to_string(), format!("{A}:1-40:42-46,{A}:tag:7"));
        assert_eq!(set.sids().unwrap().len(), 2);
        assert_eq!("1-2-3, 0-1-9".parse::<GtidSet>().unwrap().to_string(), "0-1-9,1-2-3");
        for text in
            [A, "A:1", "A:0", "A:5-4", "A:", "A:tag", "A:1'", "0-1", "0-1-2,0-1-3", "A:1,0-1-2"]
        {
            let text = if text == "A:1" { text.into() } else { text.replace('A', A) };
            assert!(text.parse::<GtidSet>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_set_has_exactly_what_was_added(numbers in prop::collection::vec(1..40_u64, 0..60)) {
            let gtid = |number| Gtid::Mysql(GtidSource(A.parse().unwrap(), String::new()), number);
            let mut set = GtidSet::default();
            numbers.iter().for_each(|number| set.add(&gtid(*number)));
            let held: BTreeSet<u64> = (0..50).filter(|number| set.definitely_contains(&gtid(*number))).collect();
            prop_assert_eq!(held, BTreeSet::from_iter(numbers));
            prop_assert_eq!(set.to_string().parse::<GtidSet>().unwrap(), set);
        }
    }
}
