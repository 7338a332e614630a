//! A local store that an earlier process has left.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::RwLock;
use tidelog::store::{Change, File, OpenStore, StateStore, Visitor};
use tidelog::{Result, block_on};

use crate::site::{KIB, MIB, Site, Store, noise};

/// Opens when `gate` allows, and reports at each background read how many are under way.
struct SlowStore<S> {
    inner: S,
    gate: Arc<RwLock<()>>,
    reader_count: AtomicUsize,
    reports: mpsc::Sender<usize>,
}

impl OpenStore for SlowStore<File> {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        drop(self.gate.read());
        let (inner, gate) = (self.inner.open(directory, memory)?, self.gate.clone());
        Ok(Box::new(SlowStore {
            inner,
            gate,
            reader_count: 0.into(),
            reports: self.reports.clone(),
        }))
    }

    fn reuse_name(&self) -> Option<&'static str> {
        self.inner.reuse_name()
    }
}

impl StateStore for SlowStore<Box<dyn StateStore>> {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        if std::thread::current().name() == Some("tidelog-back") {
            let _ = self.reports.send(self.reader_count.fetch_add(1, SeqCst) + 1);
            std::thread::sleep(Duration::from_millis(5));
            self.reader_count.fetch_sub(1, SeqCst);
        }
        self.inner.get(partition, key)
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        self.inner.scan(partition, prefix, from, visit)
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        self.inner.apply(partition, batch)
    }

    fn value_len(&self) -> usize {
        self.inner.value_len()
    }
}

#[test]
fn the_verification_of_missed_tables_takes_two_threads_at_most() -> Result<()> {
    let (site, local) =
        (Site { memory: MIB, ..Site::new(Store::File) }, tempfile::tempdir().unwrap());
    let builder = || site.builder().local_folder(local.path());
    {
        let job = block_on(builder().store(File).open())?;
        let backend = &mut block_on(job.backend::<u64>("operator"))?;
        let value = backend.value::<Bytes>("value")?;
        (0..3000).try_for_each(|key| value.set(&mut backend.key(&key), &noise(key, KIB)))?;
        backend.checkpoint(1).wait()?;
        block_on(job.materialize())?;
        backend.checkpoint(2).wait()?;
    }

    let (gate, (reports, reader_counts)) = (Arc::new(RwLock::new(())), mpsc::channel());
    let store = SlowStore { inner: File, gate: gate.clone(), reader_count: 0.into(), reports };
    let closed_gate = gate.write();
    let job = block_on(builder().store(store).open())?;
    let backend = &mut block_on(job.backend::<u64>("operator"))?;
    let value = backend.value::<Bytes>("value")?;
    for key in (0..3000).step_by(10) {
        assert!(value.get(&mut backend.key(&key))? == Some(noise(key, KIB)));
    }
    drop(closed_gate);
    for _ in 0..30 {
        let reader_count = reader_counts.recv_timeout(Duration::from_secs(60)).unwrap();
        assert!(reader_count <= 2, "{reader_count} tables are being verified");
    }
    Ok(())
}
