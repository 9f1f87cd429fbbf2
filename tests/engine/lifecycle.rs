//! Pipelines start, stop and are dropped within one process, and leave no thread behind.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use cdc_core::RunContext;
use cdc_core::observer::Observer;
use cdc_engine::{Definition, Ending, OpenPipeline, Options, Pipeline};
use cdc_run::registry::REGISTRY;
use oracle_double::{Fault, Flavor};

use crate::support::{
    Job, Kafka, KafkaGateway, Mysql, MysqlSource, OpenSearch, Oracle, PRINT, Release, Running,
    output_of, transform, wait_until,
};

#[derive(Default)]
struct Counts {
    delivered: AtomicU64,
    is_waiting: AtomicBool,
}

impl Observer for Counts {
    fn batch_delivered(&self, _sink: usize, _sequence: u64, changes: u64) {
        self.delivered.fetch_add(changes, SeqCst);
    }

    fn waiting_for(&self, _peer: &str, is_waiting: bool) {
        self.is_waiting.store(is_waiting, SeqCst);
    }
}

fn start(job: &Job) -> (Pipeline, Arc<Counts>) {
    let counts = Arc::new(Counts::default());
    let definition = Definition::read(REGISTRY, &job.path("job.toml")).unwrap();
    let run = RunContext { observer: counts.clone(), ..RunContext::default() };
    (OpenPipeline::open(definition, Options::default(), run).unwrap().start().unwrap(), counts)
}

/// Each of a run's threads holds its observer.
#[track_caller]
fn drop_and_assert_joined(pipeline: Pipeline, counts: &Arc<Counts>) {
    drop(pipeline);
    assert_eq!(Arc::strong_count(counts), 1, "something of the pipeline is still alive");
}

fn one_table() -> MysqlSource {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT t VALUES (1), (2), (3)");
    source
}

#[test]
fn two_pipelines_run_in_one_process_and_each_stops_alone() {
    let (source, all, odd) = (one_table(), Mysql::new(), Mysql::new());
    let filter = transform("filter", "where = 'id % 2 = 1'");
    let jobs = [source.job(&all.sink("")), source.job(&(filter + &odd.sink("")))];
    let [(mut first, first_counts), (second, second_counts)] = jobs.each_ref().map(start);
    let delivered = || [&first_counts, &second_counts].map(|counts| counts.delivered.load(SeqCst));
    wait_until("both have their snapshot", || delivered() == [3, 2]);

    first.handle().stop();
    assert_eq!(first.wait().unwrap(), Ending::Finished);
    drop_and_assert_joined(first, &first_counts);
    source.run("INSERT t VALUES (4), (5)");
    wait_until("the second goes on", || delivered() == [3, 3]);
    assert_eq!(odd.rows("SELECT id FROM t ORDER BY id"), ["1", "3", "5"]);
    assert_eq!(all.rows("SELECT id FROM t ORDER BY id"), ["1", "2", "3"]);

    let (first, resumed) = start(&jobs[0]);
    wait_until("the first resumes", || resumed.delivered.load(SeqCst) == 2);
    source.assert_equals(&all, &["t"]);
    drop_and_assert_joined(first, &resumed);
    drop_and_assert_joined(second, &second_counts);
}

#[test]
fn a_pipeline_is_dropped_while_its_servers_are_frozen_and_loses_nothing() {
    let (source, target_server) = (one_table(), MysqlSource::new(Release::Mysql84));
    let url = target_server.server.url("root");
    let sink = format!("[[sink]]\ntype = 'mysql'\nurl = '{url}/shop'\ntimeout = '1h'\n");
    let job = source.job(&format!("timeout = '1h'\n{sink}"));
    let (pipeline, counts) = start(&job);
    wait_until("it has its snapshot", || counts.delivered.load(SeqCst) == 3);

    target_server.run("LOCK TABLES t WRITE");
    source.run("INSERT t VALUES (4)");
    let blocked = "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE LIKE '%lock'";
    let watcher = target_server.another_session();
    wait_until("its write is under way", || watcher.number(blocked) == Some(1));
    [&source, &target_server].iter().for_each(|frozen| frozen.server.signal("STOP"));
    drop_and_assert_joined(pipeline, &counts);

    [&source, &target_server].iter().for_each(|frozen| frozen.server.signal("CONT"));
    target_server.run("UNLOCK TABLES");
    job.once().succeeds();
    source.assert_equals(&target_server, &["t"]);
}

#[test]
fn a_pipeline_is_dropped_while_kafka_is_away() {
    let (mut kafka, source) = (Kafka::mocked(), one_table());
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    let capture_job = source.job(&kafka.sink("timeout = '2s'"));
    let (capture, capture_counts) = start(&capture_job);
    wait_until("the topic has the rows", || capture_counts.delivered.load(SeqCst) == 3);
    let worker_job = kafka.worker("timeout = '2s'\n[[sink]]\ntype = 'discard'\n");
    let (worker, worker_counts) = start(&worker_job);
    wait_until("the worker has the rows", || worker_counts.delivered.load(SeqCst) >= 3);

    gateway.is_down.store(true, SeqCst);
    source.run("INSERT t VALUES (4)");
    for (pipeline, counts) in [(capture, capture_counts), (worker, worker_counts)] {
        wait_until("it waits for Kafka", || counts.is_waiting.load(SeqCst));
        drop_and_assert_joined(pipeline, &counts);
    }
}

#[test]
fn a_pipeline_is_dropped_while_its_pipe_is_silent_within_a_line() {
    let job = Job::from_file(
        "[source]\ntype = 'file'\npath = 'pipe'\nkeys = { t = ['id'] }\n[[sink]]\ntype = 'discard'\n",
    );
    output_of(Command::new("mkfifo").arg(job.path("pipe")));
    let mut pipe: File = OpenOptions::new().read(true).write(true).open(job.path("pipe")).unwrap();
    writeln!(pipe, r#"{{"op":"c","source":{{"db":"s","table":"t"}},"after":{{"id":1}}}}"#).unwrap();
    let (pipeline, counts) = start(&job);
    wait_until("it has the line", || counts.delivered.load(SeqCst) == 1);
    write!(pipe, "\n{{\"op\":").unwrap();
    wait_until("it has half of the next", || rustix::io::ioctl_fionread(&pipe).unwrap() == 0);
    drop_and_assert_joined(pipeline, &counts);
}

/// Has the run pause and start again in its process, as for a resync.
fn pause(job: &Job, run: &mut Running) {
    let starts = |run: &Running| run.log().matches(" starts from ").count();
    let before = starts(run);
    job.call("dead-letters", &["drop"]).succeeds();
    run.until("it starts again", |run| starts(run) > before);
}

fn threads_and_files(run: &Running) -> [usize; 2] {
    ["task", "fd"].map(|list| fs::read_dir(format!("/proc/{}/{list}", run.id())).unwrap().count())
}

#[test]
fn pausing_a_run_again_and_again_leaks_no_thread_and_no_file() {
    const PAUSES: usize = 8;
    let (source, target, search) = (one_table(), Mysql::new(), OpenSearch::new());
    let filter = transform("filter", "where = 'id > 0'");
    let http = "[http]\nlisten = '127.0.0.1:0'\n";
    let job = source.job(&format!("{filter}{}{}{http}", target.sink(""), search.sink("")));
    let (mut run, mut usage) = (job.spawn(&[]), Vec::new());
    for id in 4..=4 + PAUSES {
        source.run(&format!("INSERT t VALUES ({id})"));
        run.until("the row arrives", |_| target.number("SELECT MAX(id) FROM t") == Some(id as _));
        usage.push(threads_and_files(&run));
        pause(&job, &mut run);
    }
    // Threads and connections come and go, but a leak would grow with each pause.
    let (first, last) = (usage[0], usage[PAUSES]);
    assert!(last[0] < first[0] + PAUSES / 2 && last[1] < first[1] + PAUSES / 2, "{usage:?}");
    run.stop().succeeds();
    source.assert_equals(&target, &["t"]);
}

#[test]
fn a_run_pauses_while_a_call_to_oracle_hangs() {
    let oracle = Oracle::double(Flavor::Pdb, 1);
    oracle.create("T", "ID NUMBER(10) PRIMARY KEY");
    oracle.run("INSERT INTO T VALUES (1)");
    let job = oracle.job(&["t"], &format!("timeout = '1h'\n{PRINT}"));
    let mut run = job.spawn(&[]);
    run.until_printed("+I T  ID=1");
    let has_hung = Arc::new(AtomicBool::new(false));
    let flag = has_hung.clone();
    oracle.on_call(move |_, _| (!flag.swap(true, SeqCst)).then_some(Fault::Hang));
    run.until("a call hangs", |_| has_hung.load(SeqCst));

    pause(&job, &mut run);
    oracle.run("INSERT INTO T VALUES (2)");
    run.until_printed("+I T  ID=2");
    run.stop().prints(&["+I T  ID=1", "+I T  ID=2"]);
}
