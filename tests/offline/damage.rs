//! Each way to spoil each object: it is named, and never gives wrong state.

use bytes::Bytes;
use tidelog::offline::{self, Filter, Sweep};
use tidelog::{ErrorKind, Result, deterministic};

use crate::bucket::{Bucket, Objects, is_pack};
use crate::failure;
use crate::fleet::{Fleet, contents_of, job};
use crate::workload::Contents;

/// The length of an envelope's prefix, and so of a seal.
const PREFIX: usize = 19;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Flip(usize),
    Truncate(usize),
    Delete,
}

impl Harm {
    fn all(len: usize) -> impl Iterator<Item = Self> {
        let flips = [0, 4, 9, len / 2, len - 1].map(Self::Flip);
        let cuts = [0, PREFIX, len / 2, len - 1].into_iter().filter(move |&cut| cut < len);
        flips.into_iter().chain(cuts.map(Self::Truncate)).chain([Self::Delete])
    }

    fn done_to(self, name: &str, objects: &Objects) -> Objects {
        let mut objects = objects.clone();
        let mut bytes = objects.remove(name).unwrap().to_vec();
        match self {
            Self::Flip(at) => bytes[at] ^= 4,
            Self::Truncate(len) => bytes.truncate(len),
            Self::Delete => return objects,
        }
        objects.insert(name.to_owned(), bytes.into());
        objects
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stored {
    ClosedJob,
    CrashedJob,
    Savepoint,
}

impl Stored {
    /// After round 6, without garbage.
    async fn objects(self) -> Result<Objects> {
        let mut bucket = Bucket::new();
        let fleet = Fleet::with_history(job(bucket.at())).await?;
        // Long enough for each log to record that only the last checkpoint is retained.
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        match self {
            Self::ClosedJob => fleet.close().await?,
            Self::CrashedJob => drop(fleet),
            Self::Savepoint => {
                bucket = Bucket::new();
                fleet.jobs[0].savepoint(bucket.at()).await?;
            }
        }
        offline::gc(bucket.at(), Sweep::Delete).await?;
        Ok(bucket.objects().await)
    }

    async fn restore(self, objects: &Objects) -> Result<Contents> {
        let location = Bucket::holding(objects).await.at();
        match self {
            Self::Savepoint => contents_of(location).await,
            _ => Fleet::single(job(location)).await?.read(),
        }
    }
}

async fn damage_in(objects: &Objects) -> Result<Vec<String>> {
    Ok(offline::verify(Bucket::holding(objects).await.at()).await?.damage)
}

/// Whether the harm takes the last object off a log, as if its writer had crashed before that.
fn shortens_the_log(name: &str, harm: Harm, objects: &Objects) -> bool {
    let directory = name.trim_end_matches(|c| c != '/');
    let last = objects.keys().rfind(|other| other.starts_with(directory));
    harm == Harm::Delete && name.starts_with("log/00000002-") && last.unwrap() == name
}

/// Whether the checkpoint can do without what was harmed.
fn is_dispensable(stored: Stored, name: &str, harm: Harm) -> bool {
    // The first run's claim, start record and seals only keep its writers fenced.
    let only_fences = name.ends_with("s/00000001") || name.starts_with("log/00000001-");
    // A job's packs hold blocks that were replaced, and its first segment stays for its blob alone.
    let is_partly_dead =
        stored != Stored::Savepoint && (is_pack(name) || name.ends_with("/0/000000000000"));
    only_fences || is_partly_dead && !matches!(harm, Harm::Delete | Harm::Truncate(0))
}

async fn every_harm_is_named_or_harmless(stored: Stored) -> Result<()> {
    let _seeded = deterministic(1);
    let whole = stored.objects().await?;
    assert_eq!(damage_in(&whole).await?, [""; 0]);
    for (name, bytes) in &whole {
        for harm in Harm::all(bytes.len()) {
            let (objects, case) = (harm.done_to(name, &whole), format!("{harm:?} of {name}"));
            let damage = damage_in(&objects).await?;
            match stored.restore(&objects).await {
                Ok(contents) if shortens_the_log(name, harm, &whole) => {
                    // That is the last checkpoint's marker, unless a seal follows it.
                    let round = if stored == Stored::ClosedJob { 6 } else { 5 };
                    assert!(contents == Contents::after(round), "{case} gave wrong state");
                }
                Ok(contents) => {
                    assert!(contents == Contents::after(6), "{case} gave wrong state");
                    assert!(is_dispensable(stored, name, harm), "{case} went unnoticed");
                    assert!(damage.iter().all(|one| one.contains(name)), "{case}: {damage:?}");
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Damaged, "{case}: {error}");
                    assert!(error.to_string().contains(name), "{case}: {error}");
                    assert!(
                        matches!(&damage[..], [one] if one.contains(name)),
                        "{case}: {damage:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn every_harm_to_a_closed_job_is_named_or_harmless() -> Result<()> {
    every_harm_is_named_or_harmless(Stored::ClosedJob).await
}

#[tokio::test(start_paused = true)]
async fn every_harm_to_a_crashed_job_is_named_or_harmless() -> Result<()> {
    every_harm_is_named_or_harmless(Stored::CrashedJob).await
}

#[tokio::test(start_paused = true)]
async fn every_harm_to_a_savepoint_is_named() -> Result<()> {
    every_harm_is_named_or_harmless(Stored::Savepoint).await
}

#[tokio::test(start_paused = true)]
async fn losing_the_last_objects_of_a_log_is_a_crash_before_they_were_written() -> Result<()> {
    let _seeded = deterministic(1);
    let bucket = Bucket::new();
    Fleet::single(job(bucket.at()).retained_checkpoints(9)).await?.play(1..=4).await?;
    let mut objects = bucket.objects().await;
    for round in [3, 2] {
        let last = objects.keys().rfind(|name| name.starts_with("log/")).unwrap().clone();
        objects.remove(&last);
        assert_eq!(Stored::CrashedJob.restore(&objects).await?, Contents::after(round));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn verify_names_all_bad_objects_also_those_of_older_checkpoints() -> Result<()> {
    let _seeded = deterministic(1);
    let bucket = Bucket::new();
    Fleet::single(job(bucket.at()).retained_checkpoints(9)).await?.play_history().await?;
    let mut objects = bucket.objects().await;
    let old_segment = objects.keys().find(|name| name.ends_with("/000000000001")).unwrap().clone();
    objects = Harm::Flip(objects[&old_segment].len() - 1).done_to(&old_segment, &objects);
    assert_eq!(Stored::CrashedJob.restore(&objects).await?, Contents::after(6));

    let packs = objects.extract_if(.., |name, _| is_pack(name)).map(|(name, _)| name);
    let bad: Vec<_> = [old_segment].into_iter().chain(packs).collect();
    let damage = damage_in(&objects).await?;
    assert_eq!((damage.len(), bad.len()), (3, 3), "{damage:?}");
    assert!(damage.iter().zip(&bad).all(|(message, name)| message.contains(name)), "{damage:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn gc_never_makes_damage_worse() -> Result<()> {
    let _seeded = deterministic(1);
    let whole = Stored::CrashedJob.objects().await?;
    for name in whole.keys() {
        for harm in [Harm::Delete, Harm::Truncate(0)] {
            let bucket = Bucket::holding(&harm.done_to(name, &whole)).await;
            let _ = offline::gc(bucket.at(), Sweep::Delete).await;
            let mut repaired = bucket.objects().await;
            repaired.insert(name.clone(), whole[name].clone());
            assert!(repaired == whole, "after {harm:?} of {name}, gc deleted more");
        }
    }
    Ok(())
}

/// An object whose envelope has this version and a changed content, under a right checksum.
fn rewrapped(object: &[u8], version: u16, change: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let body_len = u32::from_le_bytes(object[7..11].try_into().unwrap()) as usize;
    let (body, rest) = object[PREFIX..].split_at(body_len);
    let mut raw = zstd::decode_all(body).unwrap();
    change(&mut raw);
    let body = zstd::encode_all(&raw[..], 1).unwrap();
    let lengths = [body.len(), raw.len()].map(|len| (len as u32).to_le_bytes()).concat();
    let prefix = [&object[..4], &version.to_le_bytes(), &object[6..7], &lengths].concat();
    let checksum = crc32fast::hash(&[&prefix[..], &body].concat()).to_le_bytes();
    [&prefix[..], &checksum, &body, rest].concat().into()
}

fn enveloped(objects: &Objects) -> Vec<&String> {
    let is_current = |name: &&String| !name.ends_with("s/00000001");
    let has_content = |name: &&String| !is_pack(name) && objects[*name].len() > PREFIX;
    objects.keys().filter(is_current).filter(has_content).collect()
}

#[tokio::test(start_paused = true)]
async fn an_object_of_a_newer_format_asks_for_an_upgrade() -> Result<()> {
    let _seeded = deterministic(1);
    for stored in [Stored::ClosedJob, Stored::Savepoint] {
        let whole = stored.objects().await?;
        for name in enveloped(&whole) {
            let mut objects = whole.clone();
            objects.insert(name.clone(), rewrapped(&whole[name], 3, |_| {}));
            let restored = stored.restore(&objects).await.map(drop);
            for refused in [restored, damage_in(&objects).await.map(drop)] {
                let message = failure(refused, ErrorKind::Incompatible);
                assert!(message.contains(name) && message.contains("upgrade tidelog"), "{message}");
            }
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_claim_of_millions_of_writers_is_damage() -> Result<()> {
    let _seeded = deterministic(1);
    let (mut objects, name) = (Stored::ClosedJob.objects().await?, "generations/00000002");
    let millions = |raw: &mut Vec<u8>| drop(raw.splice(raw.len() - 2..raw.len() - 2, [0xff; 4]));
    objects.insert(name.to_owned(), rewrapped(&objects[name], 1, millions));
    let message = failure(Stored::ClosedJob.restore(&objects).await, ErrorKind::Damaged);
    assert!(message.contains(name) && message.contains("writers"), "{message}");
    Ok(())
}

/// Such an object may well mean other state, as when it files records under another key group.
/// But reading it must end, without a panic and in bounded memory.
#[tokio::test(start_paused = true)]
async fn nonsense_behind_a_valid_checksum_upsets_no_reader() -> Result<()> {
    let _seeded = deterministic(1);
    let rounds = std::env::var("TIDELOG_TEST_ROUNDS").map_or(150, |n| n.parse().unwrap());
    for stored in [Stored::ClosedJob, Stored::Savepoint] {
        let whole = stored.objects().await?;
        let names = enveloped(&whole);
        for seed in 0..rounds {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (name, mut objects) = (*rng.choice(&names).unwrap(), whole.clone());
            let object = rewrapped(&whole[name], 1, |raw| {
                let (at, huge) = (rng.usize(..raw.len()), [0xff; 9]);
                match rng.u8(..3) {
                    0 => raw[at] = rng.u8(..),
                    1 => raw[at] = rng.u8(..4),
                    _ => drop(raw.splice(at..at, huge.into_iter().take(rng.usize(1..=9)))),
                }
            });
            objects.insert(name.clone(), object);
            let at = Bucket::holding(&objects).await.at();
            let all = |_| std::ops::ControlFlow::Continue(());
            for outcome in [
                offline::inspect(&at).await.map(drop),
                offline::verify(&at).await.map(drop),
                offline::dump(&at, Filter::default(), all).await.map(drop),
                offline::gc(&at, Sweep::DryRun).await.map(drop),
                stored.restore(&objects).await.map(drop),
            ] {
                let message = outcome.err().map(|error| error.to_string()).unwrap_or_default();
                assert!(!message.contains("panicked"), "seed {seed} in {name}");
            }
        }
    }
    Ok(())
}
