use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use tidelog::connect::{FileSink, SinkDriver};
use tidelog::object_store::memory::InMemory;
use tidelog::object_store::throttle::{ThrottleConfig, ThrottledStore};
use tidelog::object_store::{ObjectStore, ObjectStoreExt};
use tidelog::store::Memory;
use tidelog::{Deterministic, ErrorKind, Job, JobBuilder, Location, Result, Subtask};
use tokio::time::sleep;

use crate::bucket::Bucket;

const MEMORY: usize = 400;
const MOMENT: Duration = Duration::from_millis(100);
const MINUTE: Duration = Duration::from_secs(60);

struct Site {
    checkpoints: Location,
    output: Arc<Bucket>,
    _seeded: Deterministic,
}

struct Run {
    job: Job,
    sinks: Vec<SinkDriver<FileSink<&'static str>>>,
}

fn in_memory() -> Location {
    Location::from_store(Arc::new(InMemory::new()), "")
}

fn builder(at: &Location) -> JobBuilder {
    Job::builder(at).store(Memory).retained_checkpoints(5)
}

impl Site {
    fn new() -> Self {
        Self {
            checkpoints: in_memory(),
            output: Arc::default(),
            _seeded: tidelog::deterministic(1),
        }
    }

    async fn start(&self, subtasks: u32) -> Result<Run> {
        Run::start(builder(&self.checkpoints), self.output.at(), subtasks).await
    }

    /// The committed lines, and the staged ones.
    async fn holds(&self) -> [String; 2] {
        [self.output.text("").await, self.output.text("_staged").await]
            .map(|text| text.replace('\n', ""))
    }
}

impl Run {
    async fn start(job: JobBuilder, output: Location, count: u32) -> Result<Self> {
        let mut run = Self::open(job.open().await?, output, count).await?;
        run.work().await.map(|()| run)
    }

    async fn open(job: Job, output: Location, count: u32) -> Result<Self> {
        let mut run = Self { job, sinks: Vec::new() };
        for index in 0..count {
            let (sink, waker) = (FileSink::lines(&output).memory(MEMORY), Waker::noop().clone());
            run.sinks.push(
                SinkDriver::open(&run.job, "out", Subtask { index, count }, sink, waker).await?,
            );
        }
        Ok(run)
    }

    /// Starts with one subtask, which has this sink.
    async fn start_with(job: JobBuilder, sink: FileSink<&'static str>) -> Result<Self> {
        let (job, waker) = (job.open().await?, Waker::noop().clone());
        let sinks = vec![SinkDriver::open(&job, "out", Subtask::ONLY, sink, waker).await?];
        let mut run = Self { job, sinks };
        run.work().await.map(|()| run)
    }

    /// Gives each subtask its record, and then the barrier.
    fn feed(&mut self, records: &[&'static str], barrier: u64) -> Result<()> {
        self.sinks.iter_mut().zip(records).try_for_each(|(sink, record)| sink.write(record))?;
        self.sinks.iter_mut().try_for_each(|sink| sink.barrier(barrier))
    }

    fn poll(&mut self) -> Result<()> {
        self.sinks.iter_mut().try_for_each(SinkDriver::poll)
    }

    async fn work(&mut self) -> Result<()> {
        self.work_for(50).await
    }

    async fn work_for(&mut self, moments: u32) -> Result<()> {
        for _ in 0..moments {
            sleep(MOMENT).await;
            self.poll()?;
        }
        Ok(())
    }

    /// Completes a checkpoint, and stops short of the poll that would commit it.
    async fn complete_unseen(&mut self, records: &[&'static str], id: u64) -> Result<()> {
        self.feed(records, id)?;
        sleep(MOMENT).await;
        self.poll()?;
        self.job.checkpoint(id).await.map(drop)
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_commits_what_was_pending_and_discards_the_rest_at_any_parallelism() -> Result<()>
{
    for (before, after) in [(3, 3), (3, 1), (3, 2), (3, 5)] {
        let site = Site::new();
        let mut old = site.start(before).await?;
        old.complete_unseen(&["a", "b", "c"], 1).await?;
        old.sinks[1].write("x".repeat(MEMORY).leak())?;
        sleep(MOMENT).await;
        assert_eq!(site.holds().await[0], "");
        assert_eq!(site.holds().await[1].len(), 3 + MEMORY);

        for _ in 0..2 {
            assert!(site.start(after).await?.sinks.iter().all(SinkDriver::is_settled));
            assert_eq!(site.holds().await, ["abc", ""]);
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_recovery_that_comes_late_spares_its_successors_files() -> Result<()> {
    let site = Site::new();
    let open =
        async || Run::open(builder(&site.checkpoints).open().await?, site.output.at(), 1).await;
    let (mut old, mut new) = (open().await?, open().await?);
    new.feed(&["a"], 1)?;
    sleep(MOMENT).await;
    // The old run does not know yet that it is fenced.
    old.work_for(5).await?;
    assert!(old.sinks[0].is_settled());
    new.work().await?;
    assert_eq!(site.holds().await, ["a", ""]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_listing_does_not_record_a_successors_files_as_discarded() -> Result<()> {
    let (site, delay) = (Site::new(), 10 * MOMENT);
    let config = ThrottleConfig {
        wait_list_per_call: delay,
        wait_list_with_delimiter_per_call: delay,
        ..ThrottleConfig::default()
    };
    let slow: Arc<dyn ObjectStore> = site.output.clone();
    let slow = Location::from_store(Arc::new(ThrottledStore::new(slow, config)), "");
    let has_record =
        async |name| site.output.head(&format!("_commits/{name}-00000001").into()).await.is_ok();
    let mut old = Run::open(builder(&site.checkpoints).open().await?, slow, 1).await?;
    while !has_record("owner").await {
        old.work_for(1).await?;
    }
    let mut new = site.start(1).await?;
    new.feed(&["a"], 1)?;
    assert_eq!(old.work().await.map_err(|error| error.kind()), Err(ErrorKind::Fenced));
    assert!(!has_record("discarded").await);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_aborted_checkpoints_output_goes_with_the_next() -> Result<()> {
    let site = Site::new();
    let mut run = site.start(2).await?;
    run.feed(&["0", "1"], 1)?;
    run.work().await?;
    // Subtask 1 skips checkpoint 2, which declines it.
    run.sinks[0].write("a")?;
    run.sinks[0].barrier(2)?;
    run.work().await?;
    assert_eq!(site.holds().await, ["01", "a"]);
    let listings = site.output.listings.load(Relaxed);
    run.feed(&["b", "c"], 3)?;
    run.work().await?;
    assert_eq!(site.holds().await, ["01abc", ""]);
    assert_eq!(site.output.listings.load(Relaxed), listings);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_outage_holds_back_the_marker_and_the_records() -> Result<()> {
    let site = Site::new();
    let mut run = site.start(1).await?;
    site.output.is_down.store(true, Relaxed);
    let mut written = 0;
    while run.sinks[0].is_ready()? {
        run.sinks[0].write("a")?;
        run.work().await?;
        written += 1;
        assert!(written * "a\n".len() <= MEMORY);
    }
    run.feed(&[], 1)?;
    run.work().await?;
    assert_eq!(run.job.stats().checkpoints_completed, 0);

    site.output.is_down.store(false, Relaxed);
    sleep(20 * MOMENT).await;
    run.poll()?;
    // Now the commit loses its replies.
    site.output.is_down.store(true, Relaxed);
    run.work().await?;
    assert!(run.sinks[0].is_ready()? && !run.sinks[0].is_settled());
    site.output.is_down.store(false, Relaxed);
    run.work().await?;
    assert_eq!(site.holds().await, ["a".repeat(written), String::new()]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_outage_stops_the_sink_at_its_limit_and_not_before() -> Result<()> {
    for (own_limit, limit, text) in [(None, 15 * MINUTE, "15m"), (Some(MINUTE), MINUTE, "1m")] {
        let site = Site::new();
        let sink = own_limit
            .into_iter()
            .fold(FileSink::lines(site.output.at()), FileSink::tolerated_outage);
        let mut run = Run::start_with(builder(&site.checkpoints), sink).await?;
        site.output.is_down.store(true, Relaxed);
        run.feed(&["a"], 1)?;
        sleep(limit - 10 * MOMENT).await;
        run.poll()?;

        let error = run.work().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        for part in [&format!("gave up after {text}:"), "_staged/", "the reply was lost"] {
            assert!(error.to_string().contains(part), "{error}");
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_upload_is_no_outage() -> Result<()> {
    let site = Site::new();
    let slow = ThrottleConfig { wait_put_per_call: 20 * MOMENT, ..ThrottleConfig::default() };
    let output = Location::from_store(Arc::new(ThrottledStore::new(InMemory::new(), slow)), "");
    let sink = FileSink::lines(output).tolerated_outage(MOMENT);
    let mut run = Run::start_with(builder(&site.checkpoints), sink).await?;
    run.feed(&["a"], 1)?;
    run.work_for(100).await?;
    assert!(run.sinks[0].is_settled());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_check_of_storage_that_never_answers_ends() {
    let _seeded = tidelog::deterministic(1);
    let silent = ThrottleConfig { wait_put_per_call: 600 * MINUTE, ..ThrottleConfig::default() };
    let output = Location::from_store(Arc::new(ThrottledStore::new(InMemory::new(), silent)), "");
    let error = FileSink::<u8>::lines(output).check().await.unwrap_err();
    assert!(error.to_string().ends_with("no answer"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn output_beyond_the_checkpoint_is_refused_unless_going_back_was_asked_for() -> Result<()> {
    let site = Site::new();
    let mut run = site.start(1).await?;
    run.feed(&["a"], 1)?;
    run.work().await?;
    let first = run.job.checkpoint(1).await?.name();
    for (record, id) in [("b", 2), ("c", 3)] {
        run.feed(&[record], id)?;
        run.work().await?;
    }

    let lost = Run::start(builder(&in_memory()), site.output.at(), 2).await;
    assert_eq!(lost.err().map(|error| error.kind()), Some(ErrorKind::Damaged));

    let back = builder(&site.checkpoints).go_back_to(first);
    // Asking once is enough, also if that run completes no checkpoint.
    Run::start(back, site.output.at(), 1).await?;
    site.start(1).await?.complete_unseen(&["b"], 2).await?;
    assert_eq!(site.start(1).await?.job.restored().map(|restored| restored.requested), Some(false));
    // A plain restart must not trip over checkpoint 3 of the history that was given up.
    site.start(1).await?;
    assert_eq!(site.holds().await, ["abbc", ""]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_starter_that_finds_its_successors_output_is_fenced() -> Result<()> {
    let site = Site::new();
    let slow = builder(&site.checkpoints).open().await?;
    let mut new = Run::open(builder(&site.checkpoints).open().await?, site.output.at(), 1).await?;
    new.feed(&["a"], 1)?;
    new.work_for(8).await?;
    assert_eq!(site.holds().await, ["a", ""]);
    let refused = async { Run::open(slow, site.output.at(), 1).await?.work().await }.await;
    assert_eq!(refused.map_err(|error| error.kind()), Err(ErrorKind::Fenced));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn two_sinks_cannot_share_a_location() -> Result<()> {
    let site = Site::new();
    let mut run = site.start(1).await?;
    let (sink, waker) = (FileSink::lines(site.output.at()), Waker::noop().clone());
    let second = SinkDriver::open(&run.job, "other", Subtask::ONLY, sink, waker).await;
    run.sinks.push(second?);
    assert!(run.work().await.is_err_and(|error| error.to_string().contains("another sink")));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn output_that_a_source_job_left_uncommitted_is_not_passed_over() -> Result<()> {
    let (_seeded, directory) = (tidelog::deterministic(1), tempfile::tempdir().unwrap());
    let [old, new] = ["old", "new"].map(|name| Location::from(directory.path().join(name)));
    let source = in_memory();
    let mut run = Run::open(builder(&source).open().await?, old.clone(), 1).await?;
    // A second backend holds the checkpoint back until the sink is no longer polled.
    let mut other = run.job.backend::<()>("other").await?;
    run.feed(&["a"], 1)?;
    run.work().await?;
    other.checkpoint(1).await?;
    drop((run, other));
    let parts = || std::fs::read_dir(directory.path().join("old")).unwrap().count() - 2;

    let settle = async |output: &Location| {
        let job = builder(&in_memory()).start_from(&source).open().await?;
        Run::open(job, output.clone(), 1).await?.work().await
    };
    assert!(settle(&new).await.is_err_and(|e| e.to_string().contains("never committed")));
    settle(&old).await?;
    assert_eq!(parts(), 1);
    settle(&new).await
}

#[test]
fn half_written_files_of_earlier_runs_leave_a_directory() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let staged = directory.path().join("_staged");
    std::fs::create_dir(&staged).unwrap();
    let files = ["00000001-ab-00000-00000007#1", "00000002-ab-00000-00000007#1", "notes#1"];
    files.iter().for_each(|name| std::fs::write(staged.join(name), "x").unwrap());
    let checkpoints = in_memory();
    tidelog::block_on(builder(&checkpoints).open())?;
    let job = tidelog::block_on(builder(&checkpoints).open())?;
    let sink = FileSink::<&str>::lines(directory.path());
    let mut sink = tidelog::block_on(SinkDriver::open(
        &job,
        "out",
        Subtask::ONLY,
        sink,
        Waker::noop().clone(),
    ))?;
    while !sink.is_settled() {
        std::thread::sleep(Duration::from_millis(1));
        sink.poll()?;
    }
    assert_eq!(files.map(|name| staged.join(name).exists()), [false, false, true]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_subtask_with_another_output_writes_nothing_there() -> Result<()> {
    let (site, elsewhere) = (Site::new(), Arc::<Bucket>::default());
    let mut run = Run { job: builder(&site.checkpoints).open().await?, sinks: Vec::new() };
    for (index, output) in (0..).zip([&site.output, &elsewhere]) {
        let (sink, waker) =
            (FileSink::lines(output.at()).tolerated_outage(MOMENT), Waker::noop().clone());
        run.sinks.push(
            SinkDriver::open(&run.job, "out", Subtask { index, count: 2 }, sink, waker).await?,
        );
    }
    run.feed(&["a", "b"], 1)?;
    let error = run.work().await.unwrap_err();
    assert!(error.to_string().contains("give all subtasks the same output"), "{error}");
    assert_eq!([site.output.text("").await, elsewhere.text("_staged").await], ["", ""]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_job_stops_committing_once_a_roll_back_has_taken_its_output() -> Result<()> {
    let site = Site::new();
    let mut old = site.start(1).await?;
    old.feed(&["a"], 1)?;
    old.work().await?;
    let successor = builder(&in_memory()).start_from(&site.checkpoints);
    let _new = Run::start(successor, site.output.at(), 1).await?;
    old.feed(&["b"], 2)?;
    assert_eq!(old.work().await.map_err(|error| error.kind()), Err(ErrorKind::Fenced));
    assert_eq!(site.holds().await[0], "a");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_takeover_that_dies_early_restarts_from_its_sources_later_checkpoint() -> Result<()> {
    let (site, location) = (Site::new(), in_memory());
    let start_successor =
        || Run::start(builder(&location).start_from(&site.checkpoints), site.output.at(), 1);
    let mut old = site.start(1).await?;
    let mut other = old.job.backend::<()>("other").await?;
    drop(other.checkpoint(1));
    old.feed(&["a"], 1)?;
    old.work().await?;
    old.feed(&["b"], 2)?;
    old.work().await?;

    drop(start_successor().await?);
    other.checkpoint(2).await?;
    old.sinks[0].write("c")?;
    old.sinks[0].barrier(3)?;
    assert_eq!(old.work().await.map_err(|error| error.kind()), Err(ErrorKind::Fenced));

    let mut successor = start_successor().await?;
    successor.feed(&["d"], successor.job.next_checkpoint_id())?;
    successor.work().await?;
    assert_eq!(site.holds().await, ["abd", ""]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_roll_back_to_a_checkpoint_whose_files_were_discarded_is_refused() -> Result<()> {
    let site = Site::new();
    let start_successor = |name: &str| {
        let job = builder(&in_memory().join(name)).start_from(&site.checkpoints);
        Run::start(job, site.output.at(), 1)
    };
    let mut old = site.start(1).await?;
    let mut other = old.job.backend::<()>("other").await?;
    drop(other.checkpoint(1));
    for (record, id) in [("a", 1), ("b", 2)] {
        old.feed(&[record], id)?;
        old.work().await?;
    }
    let mut successor = start_successor("first").await?;
    // The former owner records the commit of checkpoint 2, and is then stopped.
    other.checkpoint(2).await?;
    assert_eq!(old.work().await.map_err(|error| error.kind()), Err(ErrorKind::Fenced));
    successor.feed(&["c"], 2)?;
    successor.work().await?;
    assert_eq!(site.holds().await, ["ac", ""]);
    assert!(start_successor("second").await.is_err_and(|e| e.to_string().contains("discarded it")));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_start_into_a_new_output_may_be_repeated_after_its_source_has_advanced() -> Result<()> {
    let (_seeded, directory) = (tidelog::deterministic(1), tempfile::tempdir().unwrap());
    let [old, new] = ["old", "new"].map(|name| Location::from(directory.path().join(name)));
    let (source, location) = (in_memory(), in_memory());
    let mut run = Run::start(builder(&source), old, 1).await?;
    for id in 1..=2 {
        run.feed(&["a"], id)?;
        run.work().await?;
        let successor = Run::start(builder(&location).start_from(&source), new.clone(), 1).await?;
        assert!(successor.sinks[0].is_settled());
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_job_restarts_after_its_owner_record_and_files_were_deleted_by_age() -> Result<()> {
    let (_seeded, directory) = (tidelog::deterministic(1), tempfile::tempdir().unwrap());
    let (location, output) = (in_memory(), Location::from(directory.path()));
    let mut run = Run::start(builder(&location), output.clone(), 1).await?;
    for id in 1..=2 {
        run.feed(&["a"], id)?;
        run.work().await?;
    }
    let remove_parts = || {
        let paths = std::fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| std::fs::remove_file(path).is_ok()).count()
    };
    assert_eq!(remove_parts(), 2);
    std::fs::remove_file(directory.path().join("_commits/owner-00000001")).unwrap();

    let mut run = Run::start(builder(&location), output, 1).await?;
    run.feed(&["b"], 3)?;
    run.work().await?;
    assert_eq!(remove_parts(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_savepoint_without_the_sinks_state_takes_over_once_the_records_are_deleted() -> Result<()>
{
    let (_seeded, directory) = (tidelog::deterministic(1), tempfile::tempdir().unwrap());
    let (source, output) = (in_memory(), Location::from(directory.path()));
    builder(&source).open().await?.backend::<()>("other").await?.checkpoint(1).await?;
    let mut owner = Run::start(
        builder(&Location::from_store(Arc::new(InMemory::new()), "owner")),
        output.clone(),
        1,
    )
    .await?;
    owner.feed(&["a"], 1)?;
    owner.work().await?;

    let start = || Run::start(builder(&in_memory()).start_from(&source), output.clone(), 1);
    assert!(start().await.is_err_and(|e| e.to_string().contains("delete the output's _commits")));
    std::fs::remove_dir_all(directory.path().join("_commits")).unwrap();
    start().await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn an_output_without_records_is_adopted_between_a_roll_back_and_its_first_commit()
-> Result<()> {
    let (_seeded, directory) = (tidelog::deterministic(1), tempfile::tempdir().unwrap());
    let (source, location, output) = (in_memory(), in_memory(), Location::from(directory.path()));
    let mut run = Run::start(builder(&source), output.clone(), 1).await?;
    run.feed(&["a"], 1)?;
    run.work().await?;
    let mut run = Run::start(builder(&location).start_from(&source), output.clone(), 1).await?;
    run.feed(&[], 2)?;
    run.work().await?;
    std::fs::remove_dir_all(directory.path().join("_commits")).unwrap();
    assert!(Run::start(builder(&location), output, 1).await?.sinks[0].is_settled());
    Ok(())
}
