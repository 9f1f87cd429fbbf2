//! Tests seeded random DDL on three joined tables, into MySQL and an index.

mod model;
mod types;

use self::model::{JoinModel, TABLES, name};
use self::types::TYPES;
use crate::support::{seed, setting};

/// Every column moves on by the same number of types in a round, and each round has another
/// number. So over all rounds each type is followed by each other one, in each table.
fn change_every_type(rounds: usize, runs_between: bool) {
    let rounds = setting("CDC_TEST_ROUNDS", rounds);
    let mut model = JoinModel::new(&Vec::from_iter(&TYPES), seed(1) + u64::from(runs_between));
    let (mut steps, mut offset) = (Vec::from_iter(1..TYPES.len()), 0);
    model.rng.shuffle(&mut steps);
    for step in steps.into_iter().take(rounds) {
        offset += step;
        // By table: the columns that are modified, dropped and added again, or replaced by a new one.
        let plans = TABLES.map(|table| {
            let mut ways: [Vec<_>; 3] = Default::default();
            for index in 0..TYPES.len() {
                ways[model.rng.usize(..3)]
                    .push((name(table, index), &TYPES[(index + offset) % TYPES.len()]));
            }
            (table, ways)
        });
        for (table, [modified, _, replaced]) in &plans {
            modified.iter().for_each(|(name, kind)| model.modify(table, name, kind));
            model.add(
                table,
                replaced.iter().map(|(name, kind)| (format!("{name}_new"), *kind)).collect(),
            );
        }
        model.change_rows();
        runs_between.then(|| model.run_and_compare());
        for (table, [_, added_again, replaced]) in &plans {
            let names: Vec<String> =
                added_again.iter().chain(replaced).map(|(name, _)| name.clone()).collect();
            model.drop_columns(table, &names);
        }
        runs_between.then(|| model.run_and_compare());
        for (table, [_, added_again, replaced]) in plans {
            let pairs: Vec<_> =
                replaced.into_iter().map(|(name, _)| (format!("{name}_new"), name)).collect();
            model.rename(table, &pairs);
            model.add(table, added_again);
        }
        model.change_rows();
        model.run_and_compare();
    }
}

#[test]
fn every_type_becomes_others_with_runs_between() {
    change_every_type(2, true);
}

#[test]
fn every_type_becomes_others_while_the_pipeline_is_stopped() {
    change_every_type(5, false);
}

/// Changes one column at a time, so that most statements need no new copy of the table.
fn random_statements(statements: usize, runs_after: usize) {
    const NAMES: usize = 3;
    let mut model =
        JoinModel::new(&[&TYPES[1], &TYPES[5], &TYPES[16]], seed(3) + runs_after as u64);
    let mut has_long_key = [false; 3];
    for count in 1..=statements {
        let (place, kind) =
            (model.rng.usize(..TABLES.len()), &TYPES[model.rng.usize(..TYPES.len())]);
        let (table, index) = (TABLES[place], model.rng.usize(..NAMES));
        let (column, other) = (name(table, index), name(table, (index + 1) % NAMES));
        let [exists, other_exists] =
            [&column, &other].map(|name| model.columns.contains_key(&(table, name.clone())));
        // The join names the products' key and columns.
        let is_free = table != "products";
        match model.rng.u8(..8) {
            0..3 if !exists => model.add(table, vec![(column, kind)]),
            _ if !exists => {
                let default = model.value_of(kind);
                model.execute(&format!(
                    "ALTER TABLE `{table}` ADD {column} {} DEFAULT ({default})",
                    kind.sql
                ));
                model.columns.insert((table, column), kind);
            }
            0 | 1 => model.drop_columns(table, &[column]),
            2 | 3 if is_free && !other_exists => model.rename(table, &[(column, other)]),
            2 if is_free => {
                model.rename(table, &[(column.clone(), other.clone()), (other, column)])
            }
            4 if is_free => {
                has_long_key[place] ^= true;
                let parent = if table == "orders" { ", product" } else { ", `order`" };
                let more = if has_long_key[place] { parent } else { "" };
                model.alter(
                    table,
                    ["DROP PRIMARY KEY".into(), format!("ADD PRIMARY KEY (id{more})")],
                );
            }
            _ => model.modify(table, &column, kind),
        }
        if model.rng.bool() {
            model.change_rows();
        }
        if count % runs_after == 0 {
            model.run_and_compare();
        }
    }
}

#[test]
fn random_statements_with_a_run_after_each() {
    random_statements(20, 1);
}

#[test]
fn random_statements_while_the_pipeline_is_stopped() {
    random_statements(64, 8);
}
