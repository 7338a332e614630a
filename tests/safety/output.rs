//! What consumers and other programs do in an output directory.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tidelog::connect::{FileSink, SinkDriver};
use tidelog::object_store::ObjectStoreExt;
use tidelog::{ErrorKind, Job, Result, Subtask};
use tokio::time::sleep;

use crate::cli;
use crate::dataflow::{Site, counts, keys};
use crate::faulty_store::FaultyStore;
use crate::support::{assert_fails, build_job, copy_directory, take_parts};

#[test]
fn a_consumer_may_take_all_files_after_a_crash_or_a_stop() {
    let mut site = cli::Site::new(100_000);
    let (output, taken) = (site.path("output"), site.path("taken"));
    for _ in 0..5 {
        let mut run = site.start("--rate 50000 --workers 2");
        site.await_output(&mut run);
        run.crash();
        take_parts(&output, &taken);
    }
    for _ in 0..2 {
        site.start("").wait().succeeded();
        take_parts(&output, &taken);
    }
    site.output = taken.display().to_string();
    site.assert_exact();
}

#[test]
fn lost_checkpoints_are_detected_after_a_consumer_has_taken_the_files() -> Result<()> {
    let site = Site::new();
    let (backup, taken) =
        (site.output().with_file_name("backup"), site.output().with_file_name("taken"));
    let run = |record_count| site.runner(1).run(|flow| site.count(flow, keys(record_count)));
    run(100)?;
    run(100)?;
    copy_directory(&site.checkpoints(), &backup);
    run(200)?;
    take_parts(&site.output(), &taken);

    fs::remove_dir_all(site.checkpoints()).unwrap();
    assert_fails(run(200), ErrorKind::Damaged, &["output is committed up to checkpoint"]);
    fs::remove_dir_all(site.checkpoints()).unwrap();
    fs::rename(backup, site.checkpoints()).unwrap();
    assert_fails(run(200), ErrorKind::Damaged, &["output is committed up to checkpoint"]);
    assert!(site.lines().is_empty());
    Ok(())
}

fn add_foreign_files(directory: &Path) {
    fs::create_dir_all(directory.join("lost+found")).unwrap();
    fs::set_permissions(directory.join("lost+found"), fs::Permissions::from_mode(0o000)).unwrap();
    for name in [&b"caf\xe9.txt"[..], b"Icon\r", b"zz\x01", b"part-notes.txt"] {
        fs::write(directory.join(OsStr::from_bytes(name)), "").unwrap();
    }
    symlink("loop", directory.join("loop")).unwrap();
    symlink(".", directory.join("self")).unwrap();
}

#[test]
fn foreign_files_are_ignored() -> Result<()> {
    let site = Site::new();
    let run = |record_count| {
        let mut options = tidelog::runtime::CoordinatorOptions::default();
        options.tolerated_outage = Duration::from_secs(10);
        site.runner(2).checkpoints(options).run(|flow| site.count(flow, keys(record_count)))
    };
    add_foreign_files(&site.output());
    run(100)?;
    ["_staged", "_commits"].iter().for_each(|name| add_foreign_files(&site.output().join(name)));
    ["", "generations", "log"]
        .iter()
        .for_each(|name| add_foreign_files(&site.checkpoints().join(name)));
    assert_eq!(run(200)?.stats.collector_failures, 0);
    assert_eq!(site.lines(), counts(200));
    Ok(())
}

type Driver = SinkDriver<FileSink<&'static str>>;

async fn open_sink(store: &Arc<FaultyStore>) -> Result<(Job, Driver)> {
    let job = build_job(&store.location("job")).open().await?;
    let sink = FileSink::lines(store.location("output"));
    let mut driver =
        SinkDriver::open(&job, "output", Subtask::ONLY, sink, Waker::noop().clone()).await?;
    poll_for_a_while(&mut driver).await.map(|()| (job, driver))
}

async fn poll_for_a_while(driver: &mut Driver) -> Result<()> {
    for _ in 0..20 {
        sleep(Duration::from_millis(100)).await;
        driver.poll()?;
    }
    Ok(())
}

async fn read_files(store: &FaultyStore, prefix: &str) -> Vec<String> {
    let mut texts = Vec::new();
    for path in store.list_paths().await.iter().filter(|path| path.as_ref().starts_with(prefix)) {
        let bytes = store.objects.get(path).await.unwrap().bytes().await.unwrap();
        texts.push(String::from_utf8(bytes.into()).unwrap());
    }
    texts
}

/// Completes a checkpoint with one record, and crashes while the store fails to write `part-*`.
async fn crash_during_commit(store: &Arc<FaultyStore>) -> Result<()> {
    let (_job, mut driver) = open_sink(store).await?;
    store.inject_fault(|path| path.contains("part-").then_some("the connection was reset"));
    driver.write("a whole line")?;
    driver.barrier(1)?;
    poll_for_a_while(&mut driver).await?;
    store.inject_fault(|_| None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_store_whose_copy_is_not_atomic_never_shows_a_partial_file() -> Result<()> {
    let (_seeded, store) = (tidelog::deterministic(1), Arc::<FaultyStore>::default());
    crash_during_commit(&store).await?;
    assert_eq!(read_files(&store, "output/part-").await, [""; 0]);
    open_sink(&store).await?;
    assert_eq!(read_files(&store, "output/part-").await, ["a whole line\n"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_partial_file_is_not_taken_for_a_committed_one() -> Result<()> {
    let (_seeded, store) = (tidelog::deterministic(1), Arc::<FaultyStore>::default());
    open_sink(&store).await?;
    crash_during_commit(&store).await?;
    let rejected = Arc::new(parking_lot::Mutex::new(String::new()));
    let part = rejected.clone();
    store.inject_fault(move |path| {
        path.contains("part-").then(|| path.clone_into(&mut part.lock())).map(|()| "503")
    });
    open_sink(&store).await?;
    store.inject_fault(|_| None);
    let part = store.list_paths().await.into_iter().find(|path| path.as_ref().contains("part-"));
    let part = part.unwrap_or_else(|| rejected.lock().as_str().into());
    store.objects.put(&part, "a who".into()).await.unwrap();
    open_sink(&store).await?;
    assert_eq!(read_files(&store, "output/part-").await, ["a whole line\n"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_staged_file_that_is_deleted_before_its_commit_is_reported_at_every_start() -> Result<()>
{
    let (_seeded, store) = (tidelog::deterministic(1), Arc::<FaultyStore>::default());
    let (job, mut driver) = open_sink(&store).await?;
    driver.write("a line")?;
    driver.barrier(1)?;
    sleep(Duration::from_secs(1)).await;
    for path in store.list_paths().await.iter().filter(|path| path.as_ref().contains("_staged")) {
        store.objects.delete(path).await.unwrap();
    }
    assert_fails(
        poll_for_a_while(&mut driver).await,
        ErrorKind::Damaged,
        &["neither committed nor staged"],
    );
    drop((job, driver));
    assert_fails(open_sink(&store).await, ErrorKind::Damaged, &["neither committed nor staged"]);
    Ok(())
}

#[test]
fn a_word_count_that_format_1_left_in_mid_run_is_adopted() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/word-count");
    let site = cli::Site::with_text(fs::read_to_string(fixture.join("input.txt")).unwrap());
    ["checkpoints", "output"]
        .iter()
        .for_each(|name| copy_directory(&fixture.join(name), &site.path(name)));

    // The last two files have both their names. This one goes back to having only its staged name.
    fs::remove_file(site.path("output/part-000000000004-5f3a086499c23a28-00001-00000")).unwrap();

    let mut other = cli::Site::new(100);
    other.finish("");
    other.finish("");
    other.output.clone_from(&site.output);
    other.start("").wait().failed(1, &["not the output that"]);

    site.finish("");
    assert_eq!(site.path("output/_staged").read_dir().unwrap().count(), 0);
    other.start("").wait().failed(1, &["belongs to the job at"]);
}
