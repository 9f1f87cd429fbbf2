//! Makes seeded random edits among random changes, DDL and kills. Each target must then equal SQL
//! over the source. `CDC_TEST_EDITS` says how many rounds, and `CDC_TEST_SEED` which.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::support::{
    Mysql, MysqlSource, Release, Running, ShopPipeline, Writers, assert_same_rows, seed, setting,
};

const SIZES: (u32, u32) = (1_500, 60);
const STEPS_PER_ROUND: usize = 10;

#[test]
fn after_random_edits_each_target_equals_sql_over_the_source() {
    let rounds = setting("CDC_TEST_EDITS", 3);
    let mut shop = ShopPipeline::new(MysqlSource::new(Release::Mysql84), Mysql::new(), SIZES);
    let (mut rng, second, mut columns) = (Rng::with_seed(seed(1)), Mysql::new(), 0..);
    let second_sink = second.sink("name = \"second\"\ntables = [\"joined\", \"visits\"]");
    shop.job.once().succeeds();
    let mut earlier = shop.version;
    for _ in 0..rounds {
        let (writers, mut run) =
            (Writers::start(&shop.source, 2, SIZES, &mut rng), None::<Running>);
        for _ in 0..STEPS_PER_ROUND {
            let table = rng.choice(["orders", "products", "visits"]).unwrap();
            match rng.u8(..14) {
                0..4 => {
                    earlier = shop.version;
                    shop.change_to(earlier.next(&mut rng));
                }
                4 => {
                    let current = shop.version;
                    shop.change_to(std::mem::replace(&mut earlier, current));
                }
                5 => match shop.job.pipeline() {
                    with if with.contains(&second_sink) => shop.job.edit(&second_sink, ""),
                    without => shop.job.write("job.toml", without + &second_sink),
                },
                6 if table != "visits" => {
                    let default = rng.choice(["", "DEFAULT 7"]).unwrap();
                    let statement = format!(
                        "ALTER TABLE {table} ADD x{} INT {default}",
                        columns.next().unwrap()
                    );
                    println!("{statement}");
                    shop.source.run(&statement);
                }
                7 if table == "visits" => shop.source.run("TRUNCATE visits"),
                8 | 9 => run = None,
                10 | 11 => shop.alter_source(&mut rng),
                _ => {}
            }
            if rng.u8(..4) > 0 {
                run.get_or_insert_with(|| shop.job.spawn(&[])).until_logged("starts from");
            }
            thread::sleep(Duration::from_millis(rng.u64(..1200)));
            run.iter_mut().for_each(|run| run.assert_is_running());
        }
        drop(writers);
        let log = run.map(|run| run.stop().succeeds().stderr).unwrap_or_default();
        assert!(!log.contains("refused"), "{log}");
        println!("{log}{}", shop.job.once().succeeds().stderr);
        shop.assert_is_right();
        if shop.job.pipeline().contains(&second_sink) {
            for query in ["SELECT id, product, name FROM joined", "SELECT * FROM visits"] {
                assert_same_rows(query, shop.mysql.rows(query), second.rows(query));
            }
        }
    }
    shop.job.call("verify", &[]).succeeds();
}
