//! Injects seeded faults into a pipeline that ends in PostgreSQL, while its source is written to.
//! `CDC_TEST_FAULTS` says how many, and `CDC_TEST_SEED` which.

mod oracle;
mod pgbench;

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::support::{Job, Postgres, PostgresServer, Running, seed, setting};

const FAULTS_PER_CHECK: usize = 7;
const CUT_SESSIONS: &str =
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'cdc-run%'";

#[derive(Clone, Copy, Debug)]
enum Fault {
    CrashAt(&'static str),
    Kill,
    RestartSource(&'static str),
    RestartTarget(&'static str),
    CutSource,
    CutTarget,
    Edit,
    EditAndCrashAt(&'static str),
    Alter(usize),
    Verify,
}

const FAULTS: [Fault; 24] = {
    use Fault::*;
    [
        CrashAt("read"),
        CrashAt("forwarded"),
        CrashAt("backlogged"),
        CrashAt("transformed"),
        CrashAt("postgres-prepared"),
        CrashAt("postgres-written"),
        CrashAt("postgres-committed"),
        CrashAt("acknowledged"),
        CrashAt("checkpointed"),
        Kill,
        RestartSource("QUIT"),
        RestartSource("INT"),
        RestartTarget("QUIT"),
        RestartTarget("INT"),
        CutSource,
        CutTarget,
        Edit,
        Edit,
        EditAndCrashAt("backfill-ready"),
        EditAndCrashAt("backfill-switched"),
        Alter(0),
        Alter(1),
        Alter(2),
        Verify,
    ]
};

/// A database with the tables of [`query`], and some more.
trait Source {
    /// A pipeline that copies the tables, and writes `query(0)` to `joined`.
    fn job(&self, target: &Postgres) -> Job;
    fn keep_load_running(&mut self);
    fn stop_load(&mut self);
    /// `QUIT` is a crash, and `INT` a clean stop.
    fn restart(&mut self, signal: &str);
    fn cut_sessions(&self);
    /// Runs one of three statements that change rows with no events.
    fn alter(&mut self, which: usize);
    fn assert_equals(&self, target: &Postgres, limit: u32);
}

struct Pipeline<'p, S> {
    source: &'p mut S,
    target_server: PostgresServer,
    target: Postgres,
    job: Job,
    /// The query takes the notes whose `n` is above it.
    limit: u32,
}

fn query(limit: u32) -> String {
    format!(
        "SELECT id, bid, tbalance, body FROM notes JOIN pgbench_tellers ON tid = n WHERE n > {limit}"
    )
}

impl<S: Source> Pipeline<'_, S> {
    fn edit(&mut self, rng: &mut Rng) {
        let limit = (self.limit + rng.u32(1..8)) % 8;
        self.job.edit(&query(self.limit), &query(limit));
        self.limit = limit;
    }

    fn sequence(&self) -> u64 {
        self.target.number("SELECT max(sequence) FROM _cdc_run_position").unwrap_or(0)
    }

    /// Causes the fault, and returns the run unless the fault has ended it.
    fn inject(&mut self, fault: Fault, run: Option<Running>, rng: &mut Rng) -> Option<Running> {
        if let Fault::CrashAt(point) | Fault::EditAndCrashAt(point) = fault {
            drop(run);
            let count = if matches!(fault, Fault::CrashAt(_)) { rng.u8(1..9) } else { 1 };
            matches!(fault, Fault::EditAndCrashAt(_)).then(|| self.edit(rng));
            let outcome =
                self.job.crash_at(&format!("{point}:{count}"), &["job.toml", "--once"]).exit();
            assert!(matches!(outcome.status, None | Some(0)), "{}", outcome.stderr);
            return None;
        }
        let (mut run, goal) = (run.unwrap_or_else(|| self.job.spawn(&[])), self.sequence() + 2);
        run.until("it delivers", |run| {
            self.sequence() >= goal && run.log().contains("starts from")
        });
        match fault {
            Fault::RestartSource(signal) => self.source.restart(signal),
            Fault::RestartTarget(signal) => {
                self.target_server.stop(signal);
                self.target_server.start_again();
            }
            Fault::CutSource => self.source.cut_sessions(),
            Fault::CutTarget => self.target.run(CUT_SESSIONS),
            Fault::Edit => self.edit(rng),
            Fault::Alter(which) => self.source.alter(which),
            // A backfill may be under way, so rows may differ.
            Fault::Verify => assert!(!self.job.call("verify", &[]).stderr.contains("slot")),
            _ => return None,
        }
        thread::sleep(Duration::from_millis(rng.u64(..800)));
        Some(run)
    }
}

fn play(source: &mut impl Source, target_version: u32) {
    let count = setting("CDC_TEST_FAULTS", FAULTS.len());
    let (target_server, mut rng) = (
        PostgresServer::start(target_version),
        Rng::with_seed(seed(1) + u64::from(target_version)),
    );
    let target = target_server.database("copy");
    let mut pipeline =
        Pipeline { job: source.job(&target), source, target_server, target, limit: 0 };
    let mut faults = Vec::from_iter(FAULTS.into_iter().cycle().take(count));
    rng.shuffle(&mut faults);
    for round in faults.chunks(FAULTS_PER_CHECK) {
        let mut run = None;
        for fault in round {
            println!("{fault:?}");
            pipeline.source.keep_load_running();
            run = pipeline.inject(*fault, run, &mut rng);
        }
        pipeline.source.stop_load();
        run.map(|run| run.stop().succeeds());
        pipeline.job.once().succeeds();
        pipeline.source.assert_equals(&pipeline.target, pipeline.limit);
    }
    pipeline.job.call("verify", &[]).succeeds();
}
