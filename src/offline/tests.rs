//! Snapshots that are too large to download whole, scaled down by a small budget.

use std::ops::ControlFlow;
use std::sync::Arc;

use futures::TryStreamExt;
use object_store::ObjectStore;
use object_store::memory::InMemory;
use parking_lot::Mutex;

use super::{Filter, dump, reading, savepoint};
use crate::state::ValueState;
use crate::store::Memory;
use crate::{Backend, ErrorKind, Job, Location, Result, block_on};

/// Batches have 8 KiB, and up to 128 KiB are small.
const MEMORY: u64 = 64 << 10;
const KEYS: u64 = 4000;
const VALUE: usize = 128;

struct Large {
    job: Job,
    backend: Backend<u64>,
    blob: ValueState<Vec<u8>>,
}

fn noise(key: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(key);
    (0..len).map(|_| rng.u8(..)).collect()
}

fn in_memory() -> Location {
    Location::from_store(Arc::new(InMemory::new()), "")
}

impl Large {
    fn open(at: &Location) -> Result<Self> {
        let job = block_on(Job::builder(at).store(Memory).open())?;
        let mut backend = block_on(job.backend("blobs"))?;
        Ok(Self { blob: backend.value("blob")?, job, backend })
    }

    /// Replaces all values and packs, and deletes the old ones.
    fn rewrite(mut self, len: usize) -> Result<()> {
        let (Self { job, backend, blob }, id) = (&mut self, len as u64 * 2);
        (0..KEYS).try_for_each(|key| blob.set(&mut backend.key(&key), &noise(key, len)))?;
        backend.checkpoint(id).wait()?;
        block_on(job.materialize())?;
        backend.checkpoint(id + 1).wait()?;
        block_on(self.job.close())
    }
}

#[test]
fn a_large_snapshot_is_copied_and_dumped_in_batches() -> Result<()> {
    let (at, store) = (in_memory(), Arc::new(InMemory::new()));
    let target = Location::from_store(store.clone(), "");
    Large::open(&at)?.rewrite(VALUE)?;
    let to = target.clone();
    let saved = block_on(reading(MEMORY, at, |reader| savepoint::copy(reader, to)))?;
    let objects: Vec<_> = block_on(store.list(None).try_collect()).unwrap();
    assert!(saved.entries == KEYS && objects.len() > 50, "{saved:?}");

    let seen = Arc::new(Mutex::new((Vec::new(), 0)));
    let shared = seen.clone();
    block_on(reading(MEMORY, target, |reader| {
        let directory = reader.store.scratch_directory.join("..");
        dump::read(reader, Filter::default(), move |entry| {
            let ((keys, peak), key) = (&mut *shared.lock(), entry.key.unwrap().as_u64().unwrap());
            assert_eq!(entry.value.unwrap(), hex::encode(noise(key, VALUE)));
            let entries = walkdir::WalkDir::new(&directory).into_iter().flatten();
            let files = entries.flat_map(|it| it.path().metadata()).filter(|it| it.is_file());
            *peak = files.map(|file| file.len()).sum::<u64>().max(*peak);
            keys.push(key);
            ControlFlow::Continue(())
        })
    }))?;
    let (keys, peak_disk) = &mut *seen.lock();
    keys.sort();
    assert_eq!(*keys, Vec::from_iter(0..KEYS));
    assert!(*peak_disk < saved.bytes / 10, "{peak_disk} bytes on disk for {saved:?}");
    Ok(())
}

#[test]
fn a_large_dump_that_its_job_overtakes_says_so() -> Result<()> {
    let at = in_memory();
    Large::open(&at)?.rewrite(VALUE)?;
    let mut successor = Some(Large::open(&at)?);
    let overtake = move |_| {
        successor.take().into_iter().for_each(|job| job.rewrite(VALUE + 1).unwrap());
        ControlFlow::Continue(())
    };
    let dumped = reading(MEMORY, at, |reader| dump::read(reader, Filter::default(), overtake));
    let error = block_on(dumped).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert!(error.to_string().contains("dump a savepoint"), "{error}");
    Ok(())
}
