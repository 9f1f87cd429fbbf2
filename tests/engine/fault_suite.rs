//! Injects seeded faults into the real binary and servers under a steady load. `CDC_TEST_FAULTS`
//! says how many, and `CDC_TEST_SEED` which.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::support::proxy::{self, PacketAction};
use crate::support::{
    Mysql, MysqlServer, MysqlSource, Release, Running, ShopPipeline, USER, Writers, on_releases,
    seed, setting, wait_until,
};

const SIZES: (u32, u32) = (1_500, 60);
/// Later changes could hide a wrong row, so the targets are compared this often.
const FAULTS_PER_CHECK: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    CrashAt(&'static str),
    Kill,
    RestartSource(&'static str),
    RestartTarget(&'static str),
    CutSource,
    CutTarget,
    LoseReply,
    LoseCommit,
    LoseCommitReply,
    LoseBulkReply,
    ThrottleBulk,
    ThrottleItems,
    FillDisk,
    /// The transforms are edited, while the pipeline runs if it does.
    Edit,
    /// They are edited between two runs, and the backfill crashes.
    EditAndCrashAt(&'static str),
    /// DDL changes the source's rows with no events.
    AlterSource,
}

const FAULTS: [Fault; 33] = {
    use Fault::*;
    [
        CrashAt("read"),
        CrashAt("forwarded"),
        CrashAt("backlogged"),
        CrashAt("transformed"),
        CrashAt("mysql-prepared"),
        CrashAt("mysql-written"),
        CrashAt("mysql-committed"),
        CrashAt("bulk-sent"),
        CrashAt("acknowledged"),
        CrashAt("checkpointed"),
        Kill,
        RestartSource("KILL"),
        RestartSource("TERM"),
        RestartTarget("KILL"),
        RestartTarget("TERM"),
        CutSource,
        CutTarget,
        LoseReply,
        LoseCommit,
        LoseCommitReply,
        LoseBulkReply,
        ThrottleBulk,
        ThrottleItems,
        FillDisk,
        Edit,
        Edit,
        Edit,
        EditAndCrashAt("backfill-ready"),
        EditAndCrashAt("backfill-switched"),
        EditAndCrashAt("backfill-repaired"),
        EditAndCrashAt("backfill-written"),
        AlterSource,
        AlterSource,
    ]
};

/// The fault that a proxy is to cause at its next chance.
#[derive(Clone, Default)]
struct PendingFault(Arc<Mutex<Option<Fault>>>);

impl PendingFault {
    fn take_if_is(&self, fault: Fault) -> bool {
        self.0.lock().unwrap().take_if(|pending| *pending == fault).is_some()
    }
}

fn put_proxies_before_the_sinks(shop: &ShopPipeline) -> PendingFault {
    let pending_fault = PendingFault::default();
    let pending = pending_fault.clone();
    let url = proxy::mysql(&shop.mysql.url, move |packet| match packet.ends_with(b"COMMIT") {
        true if pending.take_if_is(Fault::LoseCommit) => PacketAction::DropRequest,
        true if pending.take_if_is(Fault::LoseCommitReply) => PacketAction::DropReply,
        // The packet executes a prepared statement.
        false if packet.first() == Some(&0x17) && fastrand::u8(..4) == 0 => match () {
            () if pending.take_if_is(Fault::CutTarget) => PacketAction::DropRequest,
            () if pending.take_if_is(Fault::LoseReply) => PacketAction::DropReply,
            () => PacketAction::Pass,
        },
        _ => PacketAction::Pass,
    });
    shop.job.edit(&shop.mysql.url, &url);
    let pending = pending_fault.clone();
    let url = proxy::bulks(&shop.search.url, move |body, send| match () {
        () if pending.take_if_is(Fault::LoseBulkReply) => (0, send(body).1),
        () if pending.take_if_is(Fault::ThrottleBulk) => (429, String::new()),
        () if pending.take_if_is(Fault::ThrottleItems) => throttled_items(body),
        () => send(body),
    });
    shop.job.edit(&shop.search.url, &url);
    pending_fault
}

/// A reply that refuses each action of the bulk. That of a sink's check has one delete.
fn throttled_items(bulk: &str) -> (u16, String) {
    let items = match bulk.matches("external_gte").count() {
        0 => vec![r#"{"delete":{"status":429,"error":"busy"}}"#],
        count => vec![r#"{"index":{"status":429,"error":"busy"}}"#; count],
    };
    (200, format!(r#"{{"items":[{}]}}"#, items.join(",")))
}

/// Causes the fault, and returns the run unless the fault has ended it.
fn inject(
    fault: Fault,
    shop: &mut ShopPipeline,
    run: Option<Running>,
    (pending_fault, rng): (&PendingFault, &mut Rng),
) -> Option<Running> {
    if let Fault::EditAndCrashAt(point) = fault {
        drop(run);
        shop.change_to(shop.version.next(rng));
        // Not every edit leaves a row to write.
        let outcome = shop.job.crash_at(point, &["job.toml", "--once"]).exit();
        assert!(matches!(outcome.status, None | Some(0)), "{}", outcome.stderr);
        return None;
    }
    if matches!(fault, Fault::Edit | Fault::AlterSource) {
        match fault {
            Fault::Edit => shop.change_to(shop.version.next(rng)),
            _ => shop.alter_source(rng),
        }
        thread::sleep(Duration::from_millis(rng.u64(..1500)));
        return run;
    }
    if let Fault::CrashAt(point) = fault {
        drop(run);
        let count = rng.u8(1..=if point == "mysql-prepared" { 3 } else { 8 });
        let outcome = shop.job.crash_at(&format!("{point}:{count}"), &["job.toml"]).exit();
        assert_eq!(outcome.status, None, "{}", outcome.stderr);
        return None;
    }
    let (mut run, goal) = (run.unwrap_or_else(|| shop.job.spawn(&[])), shop.sequence() + 2);
    run.until("it delivers", |run| shop.sequence() >= goal && run.log().contains("starts from"));
    thread::sleep(Duration::from_millis(rng.u64(..60)));
    match fault {
        Fault::Kill => return None,
        Fault::RestartSource(signal) => shop.source.restart(signal, &[]),
        Fault::RestartTarget(signal) => shop.mysql.restart(signal, || {}),
        Fault::CutSource => {
            let user = USER.split(':').next().unwrap();
            let sessions = shop.source.rows(&format!(
                "SELECT ID FROM information_schema.PROCESSLIST WHERE USER = '{user}'"
            ));
            sessions.iter().for_each(|id| drop(shop.source.try_run(&format!("KILL {id}"))));
        }
        // Writes beyond this file size fail. The limit leaves room for the log.
        Fault::FillDisk => {
            let limit = format!("--fsize={}", run.log().len() + 4096);
            assert!(
                Command::new("prlimit")
                    .args([&format!("--pid={}", run.id()), &limit])
                    .status()
                    .unwrap()
                    .success()
            );
            run.exit().stops(&["the state in", "its disk has room"]);
            return None;
        }
        _ => {
            *pending_fault.0.lock().unwrap() = Some(fault);
            run.until("the fault strikes", |_| pending_fault.0.lock().unwrap().is_none());
        }
    }
    Some(run)
}

#[test]
fn no_row_is_lost_doubled_or_stale() {
    let count = setting("CDC_TEST_FAULTS", FAULTS.len());
    play(Release::Mysql84, FAULTS.into_iter().cycle().take(count).collect());
}

/// The two releases share the kinds of faults.
fn none_is_on_a_server_as_it_is_installed(release: Release) {
    play(release, FAULTS.into_iter().skip(release.is_57().into()).step_by(2).collect());
}
on_releases!(none_is_on_a_server_as_it_is_installed: Default57, Default84);

fn play(release: Release, mut faults: Vec<Fault>) {
    let target = Mysql::of(MysqlServer::start(Release::Mysql84, &[]));
    let (mut shop, mut rng) =
        (ShopPipeline::new(MysqlSource::new(release), target, SIZES), Rng::with_seed(seed(1)));
    let pending_fault = put_proxies_before_the_sinks(&shop);
    rng.shuffle(&mut faults);
    let mut counts = BTreeMap::<_, u32>::new();
    for round in faults.chunks(FAULTS_PER_CHECK) {
        let (writers, mut run) = (Writers::start(&shop.source, 2, SIZES, &mut rng), None);
        for fault in round {
            println!("{fault:?}");
            run = inject(*fault, &mut shop, run, (&pending_fault, &mut rng));
            *counts.entry(*fault).or_default() += 1;
        }
        drop(writers);
        run.map(|run| run.stop().succeeds());
        shop.job.once().succeeds();
        shop.assert_is_right();
    }
    shop.job.call("verify", &[]).succeeds();
    println!("{} faults in {} batches: {counts:?}", faults.len(), shop.sequence());
}

#[test]
fn a_backfill_waits_for_an_index_that_is_too_busy_for_its_check() {
    let (shop, mut is_busy) = (ShopPipeline::small(), true);
    let url = proxy::bulks(&shop.search.url, move |body, send| {
        match body.contains("%check") && std::mem::take(&mut is_busy) {
            true => throttled_items(body),
            false => send(body),
        }
    });
    shop.job.edit(&shop.search.url, &url);
    let outcome = shop.job.call("resync", &[]).succeeds();
    assert!(outcome.stderr.contains("takes no documents for now"), "{}", outcome.stderr);
    shop.assert_is_right();
}

#[test]
fn a_reader_never_sees_half_of_a_transfer() {
    const SUM: &str = "SELECT (SELECT SUM(n) FROM giro) + (SELECT SUM(n) FROM savings)";
    let source = MysqlSource::new(Release::Mysql84);
    source.run(
        "CREATE TABLE giro (id INT PRIMARY KEY, n INT); INSERT giro VALUES (0, 500), (1, 500); \
         CREATE TABLE savings (n INT); INSERT savings VALUES (0)",
    );
    let ((job, target), is_over) = (source.mirror(""), AtomicBool::new(false));
    let (url, sequence) =
        (&target.url, || target.number("SELECT MAX(sequence) FROM _cdc_run_position"));
    let reads = thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let reader = Mysql::connect(url).unwrap();
            let reads = std::iter::repeat_with(|| reader.number(SUM));
            reads
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .inspect(|sum| assert_eq!(*sum, Some(1000)))
                .count()
        });
        for _ in 0..5 {
            let (_run, earlier) = (job.spawn(&[]), sequence());
            for step in 1..100 {
                source.run(&format!("BEGIN; UPDATE giro SET n = n - {step} WHERE id = {step} % 2; INSERT savings VALUES ({step}); COMMIT"));
            }
            wait_until("it delivers", || sequence() > earlier);
        }
        let outcome = job.once();
        is_over.store(true, Ordering::Relaxed);
        outcome.succeeds();
        reader.join().unwrap()
    });
    assert!(reads > 100);
    source.assert_equals(&target, &["giro", "savings"]);
}
