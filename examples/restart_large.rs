//! One run of the job that `scripts/restart-large` kills and restarts.
//!
//! The first run writes SIZE of state that does not compress. Every run then checks a sample of
//! it, changes a thousandth, prints a line of figures, and waits to be killed.

use std::error::Error;
use std::time::Instant;

use tidelog::{ByteSize, Job, block_on};

const VALUE_BYTES: u64 = 4096;
/// One key in this many is changed, and as many others are checked.
const STRIDE: usize = 1000;
const MIB: f64 = (1 << 20) as f64;

fn value(key: u64, version: u64) -> bytes::Bytes {
    let mut bytes = vec![0; VALUE_BYTES as usize];
    fastrand::Rng::with_seed(key << 16 | version).fill(&mut bytes);
    bytes.into()
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [checkpoints, local, size, memory, store] = &arguments[..] else {
        return Err("usage: restart_large CHECKPOINTS LOCAL SIZE MEMORY STORE".into());
    };
    let (size, memory) = (size.parse::<ByteSize>()?, memory.parse::<ByteSize>()?);
    let keys = size.0.div_ceil(VALUE_BYTES);

    let start = Instant::now();
    let job = Job::builder(checkpoints.as_str()).local_folder(local).memory(memory.0);
    let job = match store.as_str() {
        "sled" => block_on(job.open())?,
        "file" => block_on(job.store(tidelog::store::File).open())?,
        "fjall" => block_on(job.store(tidelog::store::Fjall).open())?,
        _ => return Err("the store is sled, file or fjall".into()),
    };
    let mut backend = block_on(job.backend::<u64>("blobs"))?;
    let blob = backend.value::<bytes::Bytes>("blob")?;
    // The changed keys have the id of their checkpoint as their version, and all others 0.
    let restored = job.next_checkpoint_id() - 1;
    if restored == 0 {
        (0..keys).try_for_each(|key| blob.set(&mut backend.key(&key), &value(key, 0)))?;
    }
    let mut first_event = None;
    for changed in (0..keys).step_by(STRIDE) {
        let unchanged = Some((changed + 1, 0)).filter(|&(key, _)| key < keys);
        for (key, version) in [(changed, restored)].into_iter().chain(unchanged) {
            if blob.get(&mut backend.key(&key))? != Some(value(key, version)) {
                return Err(format!("key {key} has the wrong value").into());
            }
            first_event.get_or_insert_with(|| start.elapsed());
        }
    }

    let mut change_and_checkpoint = |id| {
        for key in (0..keys).step_by(STRIDE) {
            blob.set(&mut backend.key(&key), &value(key, id))?;
        }
        backend.checkpoint(id).wait()
    };
    change_and_checkpoint(restored + 1)?;
    let (first_checkpoint, adopted) = (start.elapsed(), job.stats());
    block_on(job.materialize())?;
    // This leaves some log for the next run to replay.
    change_and_checkpoint(restored + 2)?;

    let stats = job.stats();
    println!(
        "{:.2} {:.2} {:.1} {:.1} {:.1}",
        first_event.unwrap_or_default().as_secs_f64(),
        first_checkpoint.as_secs_f64(),
        stats.bytes_downloaded as f64 / MIB,
        adopted.snapshot_bytes_uploaded as f64 / MIB,
        (stats.snapshot_bytes_uploaded + stats.log_bytes_uploaded) as f64 / MIB,
    );
    Err(block_on(job.stopped()).into())
}
