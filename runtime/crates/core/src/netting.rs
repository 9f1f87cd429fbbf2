//! Reduces a transaction to one net change for each row, and detects key conflicts on the way.
//!
//! A key may have to be unique only at the end of a statement or a transaction, so for a while two
//! rows can hold it: `SET id = id + 1` may log 10→11 before 11→12. A target that applied those
//! changes one by one would lose a row.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::Result;

/// Moves rows between the lists of each key's holders, and notices when a key may have had two.
/// The caller stores the lists, in memory or on disk.
#[derive(Default)]
pub struct ConflictDetector {
    pub has_conflict: bool,
}

impl ConflictDetector {
    /// Takes a changed row out of the holders of its old key. `found` is its index among them, or
    /// `None` if this is the row's first change in the transaction.
    ///
    /// A row with no change is never listed, so a row that takes its key and gives it up again
    /// shows no second holder. `may_hide_holder` says whether that may have happened.
    pub fn release<H>(
        &mut self,
        holders: &mut Vec<H>,
        found: Option<usize>,
        may_hide_holder: impl FnOnce(&H) -> bool,
    ) -> Option<H> {
        let row = found.map(|index| holders.remove(index));
        self.has_conflict |= row.as_ref().map_or(!holders.is_empty(), may_hide_holder);
        row
    }

    /// Adds a changed row to the holders of its new key.
    pub fn acquire<H>(&mut self, holders: &mut Vec<H>, row: H) {
        self.has_conflict |= !holders.is_empty();
        holders.push(row);
    }
}

/// What [`net_changes`] must know about one kind of change.
pub trait NettingRules {
    type Change;

    /// The row's key before and after the change. An insert lacks the first, a delete the second.
    fn keys<'c>(&self, change: &'c Self::Change) -> [Option<Cow<'c, str>>; 2];

    /// The position in `holders` of the row that `next` changes. `holders` are the indexes in
    /// `rows` of the net changes that end at its old key.
    fn find_row(
        &self,
        rows: &[Self::Change],
        holders: &[usize],
        next: &Self::Change,
    ) -> Result<Option<usize>>;

    /// Whether the key that `next` gives up may also belong to a row with no change.
    fn may_hide_holder(&self, net: &Self::Change, next: &Self::Change) -> bool;

    /// Extends a row's net change by its next change.
    fn merge(&self, net: &mut Self::Change, next: Self::Change);
}

pub struct NetChanges<C> {
    /// In the order of each row's first change, with the rows that were inserted and deleted again.
    pub rows: Vec<C>,
    /// Whether a key may have had two holders. If not, the original changes are safe to apply.
    pub has_conflict: bool,
}

/// Nets the changes of one table in memory.
pub fn net_changes<R: NettingRules>(
    rules: &R,
    changes: impl IntoIterator<Item = Result<R::Change>>,
) -> Result<NetChanges<R::Change>> {
    let (mut rows, mut detector) = (Vec::new(), ConflictDetector::default());
    let mut holders_by_key = HashMap::<String, Vec<usize>>::new();
    for change in changes {
        let change = change?;
        let [old_key, new_key] = rules.keys(&change);
        let mut known_row = None;
        if let Some(holders) = old_key.as_deref().and_then(|key| holders_by_key.get_mut(key)) {
            let found = rules.find_row(&rows, holders, &change)?;
            known_row = detector.release(holders, found, |row| {
                old_key != new_key && rules.may_hide_holder(&rows[*row], &change)
            });
        }
        if let Some(key) = new_key {
            let holders = holders_by_key.entry(key.into_owned()).or_default();
            detector.acquire(holders, known_row.unwrap_or(rows.len()));
        }
        match known_row {
            Some(row) => rules.merge(&mut rows[row], change),
            None => rows.push(change),
        }
    }
    Ok(NetChanges { rows, has_conflict: detector.has_conflict })
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Rules {
        deferrable: bool,
    }

    /// A change is three bytes: the row's name, its old key and its new key, with `-` for none.
    impl NettingRules for Rules {
        type Change = Vec<u8>;

        fn keys<'c>(&self, change: &'c Vec<u8>) -> [Option<Cow<'c, str>>; 2] {
            [1, 2].map(|at| (change[at] != b'-').then(|| change[at].to_string().into()))
        }

        fn find_row(
            &self,
            rows: &[Vec<u8>],
            holders: &[usize],
            next: &Vec<u8>,
        ) -> Result<Option<usize>> {
            Ok(holders.iter().position(|row| rows[*row][0] == next[0]))
        }

        fn may_hide_holder(&self, _: &Vec<u8>, _: &Vec<u8>) -> bool {
            self.deferrable
        }

        fn merge(&self, net: &mut Vec<u8>, next: Vec<u8>) {
            net[2] = next[2];
        }
    }

    fn net(changes: &str, deferrable: bool) -> (String, bool) {
        let changes = changes.split(' ').map(|change| Ok(change.into()));
        let net = net_changes(&Rules { deferrable }, changes).unwrap();
        (String::from_utf8(net.rows.join(&b' ')).unwrap(), net.has_conflict)
    }

    #[test]
    fn keys_that_are_released_before_they_are_taken_do_not_conflict() {
        assert_eq!(net("b23 a12", false), ("b23 a12".into(), false));
        assert_eq!(net("a-1 a11 a12 b-1 a2-", false), ("a-- b-1".into(), false));
    }

    #[test]
    fn a_key_that_is_taken_before_it_is_released_conflicts() {
        assert_eq!(net("a12 b23", false), ("a12 b23".into(), true));
        assert_eq!(net("a12 b2-", false), ("a12 b2-".into(), true));
        assert_eq!(net("a-1 b-1", false), ("a-1 b-1".into(), true));
    }

    #[test]
    fn each_of_two_holders_keeps_its_own_changes() {
        assert_eq!(net("a13 b23 b34 a35", false), ("a15 b24".into(), true));
        assert_eq!(net("a13 b23 a35 b34", false), ("a15 b24".into(), true));
    }

    #[test]
    fn a_key_that_is_held_for_a_while_may_hide_its_lasting_holder() {
        assert_eq!(net("a12 a23", true), ("a13".into(), true));
        assert_eq!(net("a-1 a1-", true), ("a--".into(), true));
        assert_eq!(net("a12 a22", true), ("a12".into(), false));
        assert_eq!(net("a12 a23", false), ("a13".into(), false));
    }
}
