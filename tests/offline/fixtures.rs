//! Stored objects that every later version must open. `tests/fixtures/README.md` describes them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tidelog::offline::{self, Filter, Sweep};
use tidelog::{CheckpointName, Result, deterministic};

use crate::bucket::Bucket;
use crate::dump;
use crate::fleet::{Fleet, NOW, clock, contents_of, job};
use crate::workload::{Contents, TTL};

/// The format that this version writes.
const CURRENT_FORMAT: &str = "format-2";

const FORMATS: [&str; 2] = ["format-1", CURRENT_FORMAT];

pub fn fixture(name: &str) -> PathBuf {
    get_fixture_path("format-1", name)
}

fn get_fixture_path(format: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(format).join(name)
}

/// What `cp -r` does.
pub fn copy_directory(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_directory(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

#[tokio::test]
async fn the_stored_checkpoint_and_savepoint_read_in_full() -> Result<()> {
    let paths =
        FORMATS.map(|format| ["job", "savepoint"].map(|name| get_fixture_path(format, name)));
    for stored in paths.into_iter().flatten() {
        assert_eq!(offline::verify(&stored).await?.damage, [""; 0]);
        assert_eq!(contents_of(&stored).await?, Contents::after(6));
        let lines = dump::lines(&stored, Filter::default()).await?;
        assert_eq!(dump::contents(&lines), Contents::after(6));

        let later = job(Bucket::new().at()).start_from(&stored).clock(clock(NOW + TTL));
        let expired = Contents { orders: Default::default(), ..Contents::after(6) };
        assert_eq!(Fleet::single(later).await?.read()?, expired);
    }
    Ok(())
}

#[tokio::test]
async fn the_stored_job_goes_on_and_goes_back() -> Result<()> {
    let newest = offline::inspect(fixture("job")).await?.checkpoints.pop().unwrap();
    assert!(newest.snapshot_bytes > 0 && newest.log_objects > 2, "{newest:?}");
    let cases = FORMATS.map(|format| [(format, 2, 6), (format, 2, 4), (format, 1, 2)]);
    for (format, generation, id) in cases.into_iter().flatten() {
        let copy = tempfile::tempdir().unwrap();
        copy_directory(&get_fixture_path(format, "job"), copy.path());
        let resumed = job(copy.path()).go_back_to(CheckpointName { generation, id });
        let mut fleet = Fleet::open(resumed, 1, 2).await?;
        assert_eq!(fleet.read()?, Contents::after(id));
        fleet.play(id + 1..=7).await?;
        fleet.close().await?;
        assert_eq!(contents_of(copy.path()).await?, Contents::after(7));
    }
    Ok(())
}

/// Stops the conversion before each of its writes in turn, and then lets a new run finish.
#[tokio::test(start_paused = true)]
async fn a_crash_during_the_conversion_of_format_1_loses_nothing() -> Result<()> {
    let _seeded = deterministic(1);
    let read_objects = |name| {
        let (root, entries) =
            (fixture(name), walkdir::WalkDir::new(fixture(name)).into_iter().flatten());
        let files =
            entries.filter_map(|entry| Some((fs::read(entry.path()).ok()?, entry.into_path())));
        files
            .map(|(bytes, path)| {
                (path.strip_prefix(&root).unwrap().display().to_string(), bytes.into())
            })
            .collect()
    };
    let savepoint = Bucket::holding(&read_objects("savepoint")).await;
    for objects in [read_objects("job"), Default::default()] {
        for put_count in 0.. {
            let bucket = Bucket::holding(&objects).await;
            let play_round = async |client: Arc<Bucket>| {
                let builder = job(client.at())
                    .start_from(savepoint.at())
                    .checkpoint_timeout(Duration::from_secs(5));
                let mut fleet = Fleet::single(builder).await?;
                let restored_id = fleet.jobs[0].next_checkpoint_id() - 1;
                assert_eq!(fleet.read()?, Contents::after(restored_id));
                if restored_id < 7 { fleet.play(7..=7).await.map(drop) } else { Ok(()) }
            };
            let outcome = play_round(bucket.client(|it| it.puts_allowed = Some(put_count))).await;
            play_round(bucket.clone()).await?;
            assert_eq!(contents_of(bucket.at()).await?, Contents::after(7));
            if outcome.is_ok() {
                assert!(put_count > 4, "{put_count} writes convert nothing");
                break;
            }
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
#[ignore = "it adds the fixtures of a new format"]
async fn generate() -> Result<()> {
    let _seeded = deterministic(1);
    let (running, saved) = (Bucket::new(), Bucket::new());
    let fleet = Fleet::with_history(job(running.at()).retained_checkpoints(5)).await?;
    // One log ends in a seal, and the other as after a crash.
    fleet.jobs[1].clone().close().await?;
    tokio::time::sleep(Duration::from_secs(10)).await;
    drop(fleet);
    offline::gc(running.at(), Sweep::Delete).await?;
    offline::savepoint(running.at(), saved.at()).await?;
    for (name, bucket) in [("job", running), ("savepoint", saved)] {
        let directory = get_fixture_path(CURRENT_FORMAT, name);
        assert!(!directory.exists(), "{} must never be rewritten", directory.display());
        for (name, bytes) in bucket.objects().await {
            let file = directory.join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, bytes).unwrap();
        }
    }
    Ok(())
}
