//! Tests that the targets follow an edit of the pipeline by themselves, while changes go on flowing.

mod connections;
mod ddl;
mod edits;
mod keys;
mod leaks;
mod limits;
mod migrations;
mod model;
mod plan;

use crate::support::{Job, Mysql, MysqlSource, Release, Running};

/// A source with `people` and `towns`, and a pipeline into MySQL that has copied them and is running.
struct People {
    source: MysqlSource,
    target: Mysql,
    job: Job,
    run: Running,
}

const TABLES: &str = "CREATE TABLE people (id INT PRIMARY KEY, name VARCHAR(20), age INT, town INT); \
    INSERT people VALUES (1, 'ann', 17, 1), (2, 'bob', 30, 1), (3, 'cyd', 50, 2); \
    CREATE TABLE towns (id INT PRIMARY KEY, label VARCHAR(20)); INSERT towns VALUES (1, 'oslo'), (2, 'rome')";
const JOIN: &str =
    r#"table = "people", with = "towns", on = { town = "id" }, columns = { label = "label" }"#;

fn people_source() -> MysqlSource {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(TABLES);
    source
}

/// A `[[transform]]` for one table.
fn on(table: &str, plugin: &str, config: &str) -> String {
    format!("{}tables = [\"{table}\"]\n", crate::support::transform(plugin, config))
}

/// Puts these sections before the first sink.
fn add(job: &Job, sections: &str) {
    job.edit("[[sink]]", &format!("{sections}[[sink]]"));
}

impl People {
    /// `sections` come before the sink, and may begin with keys for the source.
    fn start(sections: &str) -> Self {
        let (source, target) = (people_source(), Mysql::new());
        let job = source.job(&format!("{sections}\n{}", target.sink("name = \"main\"")));
        job.once().succeeds();
        let mut run = job.spawn(&[]);
        run.until_logged("starts from");
        Self { source, target, job, run }
    }

    /// Adds `count` people, with ids from 100 on, and waits until the target has them.
    fn add_many(&mut self, count: u64) {
        self.source.run(&format!(
            "SET cte_max_recursion_depth = {count}; INSERT people WITH RECURSIVE n (i) AS \
             (SELECT 100 UNION ALL SELECT i + 1 FROM n WHERE i < 99 + {count}) SELECT i, 'dee', 40, 2 FROM n"
        ));
        let target = &self.target;
        self.run.until("they arrive", |_| {
            target.number("SELECT COUNT(*) FROM people WHERE id >= 100") == Some(count)
        });
    }
}
