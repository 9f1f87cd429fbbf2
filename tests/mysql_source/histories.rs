//! Runs writers through the snapshot, SIGKILLs and restarts of the server. The targets must then
//! equal the pipeline's join as the source computes it.

use fastrand::Rng;

use crate::support::{Mysql, MysqlSource, Release, ShopPipeline, Writers, on_releases, seed};

const SIZES: (u32, u32) = (6_000, 300);

fn play(release: Release, options: &[&str]) {
    let mut shop = ShopPipeline::new(MysqlSource::with(release, options), Mysql::new(), SIZES);
    let mut rng = Rng::with_seed(seed(release as u64));
    shop.job.edit("tables", "chunk_rows = 50\ntables");
    let writers = Writers::start(&shop.source, 3, SIZES, &mut rng);
    let (mut log, mut kills_in_snapshot, mut kills_after) = (String::new(), 0, 0);
    while kills_after < 4 {
        let (mut run, goal) = (shop.job.spawn(&[]), shop.sequence() + rng.u64(3..40));
        run.until("it has delivered", |_| shop.sequence() >= goal);
        let is_copied = ["orders", "visits"]
            .iter()
            .all(|table| (run.log() + &log).contains(&format!("{table} is read in full")));
        *if is_copied { &mut kills_after } else { &mut kills_in_snapshot } += 1;
        if (kills_in_snapshot, kills_after) == (2, 0) || kills_after == 2 {
            shop.source.restart(if is_copied { "TERM" } else { "KILL" }, &[]);
            run.until_logged("trying again");
            let goal = shop.sequence() + 40;
            run.until("it goes on", |_| shop.sequence() >= goal);
        }
        log += &run.log();
    }
    drop(writers);
    shop.job.once().succeeds();
    assert!(kills_in_snapshot >= 2, "{log}");
    shop.assert_is_right();
}

fn the_targets_end_equal_to_the_sources_join(release: Release) {
    play(release, &[]);
}
on_releases!(the_targets_end_equal_to_the_sources_join: Mariadb, Default57; Mysql80, Mysql84, Mysql9, Default84);

#[test]
fn they_do_so_with_no_gtids_too() {
    play(Release::Mysql84, &["--gtid-mode=OFF"]);
}
