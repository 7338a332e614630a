//! The records that barriers overtook.
//!
//! They are known only when the last barrier has arrived, long after the operator's state was cut.
//! So they have a backend of their own, which takes its barrier then.

use std::collections::VecDeque;
use std::marker::PhantomData;

use bytes::Bytes;

use crate::codec::{Codec, Key, Schema};
use crate::state::OperatorList;
use crate::{Backend, Job, Result, Router, Subtask};

pub(super) struct Storage<T> {
    backend: Backend<()>,
    records: OperatorList<Encoded<T>>,
}

impl<T: Codec> Storage<T> {
    /// Also gives the restored records whose keys `subtask` now owns. All of one key come from one
    /// subtask's list, so they keep their order.
    pub async fn open<K: Key + ?Sized>(
        job: &Job,
        operator: &str,
        subtask: Subtask,
        key: impl Fn(&T) -> &K,
    ) -> Result<(Self, VecDeque<T>)> {
        let mut backend = job.subtask_backend(&format!("{operator}/gate"), subtask).await?;
        let records = backend.states().union_list::<Encoded<T>>("in flight")?;
        let (mut router, mut own) =
            (Router::new(job.key_groups(), subtask.count)?, VecDeque::new());
        for Encoded(bytes, _) in records.get(&backend)? {
            let record = T::decode(&bytes)?;
            if router.subtask(key(&record))? == subtask.index {
                own.push_back(record);
            }
        }
        Ok((Self { backend, records }, own))
    }

    pub fn checkpoint(&mut self, id: u64, in_flight: Capture<T>) -> Result<()> {
        self.records.replace(&mut self.backend, in_flight.records)?;
        // The operator's own backend learns the same outcome.
        drop(self.backend.checkpoint(id));
        Ok(())
    }

    pub fn decline(&mut self, id: u64) {
        self.backend.decline(id);
    }

    pub fn finish(mut self) -> Result<()> {
        self.records.clear(&mut self.backend)?;
        self.backend.finish()
    }
}

/// One checkpoint's records in flight so far.
pub(super) struct Capture<T> {
    records: Vec<Encoded<T>>,
    /// As operator state counts them.
    bytes: u64,
}

impl<T: Codec> Capture<T> {
    pub fn new() -> Self {
        Self { records: Vec::new(), bytes: 0 }
    }

    /// Adds records, and says whether all have fitted within `limit` bytes.
    pub fn add<'a>(
        &mut self,
        records: impl IntoIterator<Item = &'a T>,
        limit: u64,
    ) -> Result<bool> {
        for record in records {
            let mut bytes = Vec::new();
            record.encode(&mut bytes)?;
            self.bytes += (bytes.len() + size_of::<Bytes>()) as u64;
            if self.bytes > limit {
                return Ok(false);
            }
            self.records.push(Encoded(bytes, PhantomData));
        }
        Ok(true)
    }
}

/// Stored exactly as a `T`. Keeping bytes gives a record's size, and spares it being `Clone`.
struct Encoded<T>(Vec<u8>, PhantomData<fn() -> T>);

impl<T: Codec> Codec for Encoded<T> {
    fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&self.0);
        Ok(())
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        T::decode(bytes).map(|_| Self(bytes.to_vec(), PhantomData))
    }

    fn schema() -> Result<Schema> {
        T::schema()
    }
}
