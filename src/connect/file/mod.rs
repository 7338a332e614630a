//! A sink of files in a directory or a bucket.

mod names;
mod output;
mod ownership;
mod recovery;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use object_store::PutPayload;

use super::{Committed, Pending, Sink, Start, Task};
use crate::dfs::{Network, StoreClient};
use crate::process::Process;
use crate::{Access, Error, Location, Result};
use output::Output;
use ownership::OutputRecords;

const CONCURRENT_REQUESTS: usize = 16;
const DEFAULT_MEMORY: usize = 32 << 20;
/// A file is ended at this fraction of the memory, so that writing goes on beside uploads.
const FILES_IN_MEMORY: usize = 4;

/// Writes records to files named `part-*`, directly in a directory or under a bucket's prefix.
///
/// A file appears whole, once its checkpoint is complete, and never changes. Its name is
/// `part-<checkpoint>-<lineage>-<subtask>-<number>`, so that within a [lineage](Pending::lineage)
/// names sort in the order of writing; the files of one commit may appear in any order. Until then
/// it is in `_staged/` at the same location, and so outlives the machine.
///
/// A location serves one sink of one job, which `_commits/` records, and any other job is refused.
/// A consumer may move or delete a `part-*` file as soon as it is there. A bucket cannot rename, so
/// a failure during a commit can make a file that was taken at that moment appear once more, with
/// the same name and bytes. A [long outage](Self::tolerated_outage) stops the job.
///
/// ```
/// use tidelog::connect::FileSink;
///
/// let names = FileSink::<String>::lines("s3://bucket/names");
/// let samples = FileSink::new("samples", |sample: &f32, file| file.extend(sample.to_le_bytes()));
/// ```
pub struct FileSink<T> {
    location: Location,
    encode: fn(&T, &mut Vec<u8>),
    memory: usize,
    tolerated_outage: Option<Duration>,
    output: Option<Arc<Output>>,
    /// The file that is being written.
    file: Vec<u8>,
    /// Of the files ended since the last barrier, each giving its staged name.
    uploads: Vec<Task<String>>,
    uploading_bytes: Arc<AtomicUsize>,
}

impl<T> FileSink<T> {
    /// A sink at `location`. `encode` appends a record to a file; no record is split over two.
    pub fn new(location: impl Into<Location>, encode: fn(&T, &mut Vec<u8>)) -> Self {
        Self {
            location: location.into(),
            encode,
            memory: DEFAULT_MEMORY,
            tolerated_outage: None,
            output: None,
            file: Vec::new(),
            uploads: Vec::new(),
            uploading_bytes: Arc::default(),
        }
    }

    /// A sink that writes each record as a line of text.
    pub fn lines(location: impl Into<Location>) -> Self
    where
        T: std::fmt::Display,
    {
        Self::new(location, |record, file| {
            // Writing to memory does not fail.
            let _ = std::io::Write::write_fmt(file, format_args!("{record}\n"));
        })
    }

    /// How many bytes may wait for their upload before the sink is not ready, in place of 32 MiB.
    /// A file ends at a barrier, or with the record that takes it to a quarter of this.
    #[must_use]
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// How long a request may go on failing before the job stops. The default is the job's
    /// [`tolerated_outage`](crate::JobBuilder::tolerated_outage).
    #[must_use]
    pub fn tolerated_outage(mut self, outage: Duration) -> Self {
        self.tolerated_outage = Some(outage);
        self
    }

    /// Proves that the location takes files, by writing and deleting one. Call it before opening
    /// the job, so that a mistake does not fence a healthy run; the timely runner does this by
    /// itself. It does not wait out an outage.
    pub async fn check(&self) -> Result<()> {
        let (process, _threads) = Process::start(self.memory as u64)?;
        let (location, network) = (self.location.clone(), Network::new(&process));
        let check = async move {
            probe(&StoreClient::connect(&network, &location, Access::Write).await?).await
        };
        process.executor.run(check).await
    }

    /// Returns `start` with this sink's own tolerated outage, if it has one.
    fn customize(&self, start: &Start) -> Start {
        let mut start = start.clone();
        start.run.tolerated_outage =
            start.run.tolerated_outage.map(|outage| self.tolerated_outage.unwrap_or(outage));
        start
    }

    fn end_file(&mut self) {
        if self.file.is_empty() {
            return;
        }
        let (file, uploading) = (mem::take(&mut self.file), self.uploading_bytes.clone());
        let size = file.len();
        uploading.fetch_add(size, Ordering::Relaxed);
        self.uploads.push(self.spawn(async move |output| {
            let staged = output.stage(file.into()).await;
            uploading.fetch_sub(size, Ordering::Relaxed);
            output.start.waker.wake_by_ref();
            staged
        }));
    }

    fn spawn<R, F>(&self, work: impl FnOnce(Arc<Output>) -> F) -> Task<R>
    where
        R: Send + 'static,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        match &self.output {
            Some(output) => output.start.spawn(work(output.clone())),
            None => std::future::ready(Err(Error::invalid("the file sink is not open"))).boxed(),
        }
    }
}

impl<T> Sink for FileSink<T> {
    type Record = T;
    /// The location, and the names of the files that are staged there.
    type Staged = (String, Vec<String>);

    fn describe(&self) -> String {
        format!("files in {}", self.location.absolute_name())
    }

    fn validate(&self, start: &Start, pending: &[Pending<Self::Staged>]) -> Task<Vec<Committed>> {
        let (location, files) = (self.location.clone(), list_files(pending));
        let own_start = self.customize(start);
        start.spawn(async move {
            let (client, start) = (output::connect(&location, &own_start).await?, own_start);
            let records = OutputRecords::read(&client).await?;
            let checked = records.check_owner(&start).await;
            checked
                .and_then(|()| records.check_lineage(&start, !files.is_empty()))
                .map_err(|cause| cause.context(&location))?;
            recovery::locate_files(&client, &start, &files).await?;
            if start.run.is_preview() {
                probe(&client).await?;
            }
            Ok(records.get_committed())
        })
    }

    fn open(&mut self, start: &Start) -> Result<()> {
        self.output = Some(Arc::new(Output::new(self.location.clone(), self.customize(start))));
        Ok(())
    }

    fn is_ready(&mut self) -> Result<bool> {
        let uploading = self.uploading_bytes.load(Ordering::Relaxed);
        Ok(uploading == 0 || uploading + self.file.len() < self.memory)
    }

    #[inline]
    fn write(&mut self, record: T) -> Result<()> {
        (self.encode)(&record, &mut self.file);
        if self.file.len() >= self.memory / FILES_IN_MEMORY {
            self.end_file();
        }
        Ok(())
    }

    fn stage(&mut self) -> Task<Option<Self::Staged>> {
        self.end_file();
        let names = try_join_all(mem::take(&mut self.uploads));
        let location = self.location.absolute_name();
        async { Ok(Some((location, names.await?)).filter(|(_, names)| !names.is_empty())) }.boxed()
    }

    fn commit(&mut self, batches: &[Pending<Self::Staged>]) -> Task<()> {
        let files = list_files(batches);
        self.spawn(async move |output| output.commit(files).await)
    }

    fn committed(&mut self) -> Task<Vec<Committed>> {
        self.spawn(async |output| output.take_over().await)
    }

    fn discard(&mut self) -> Task<()> {
        self.spawn(async |output| output.discard().await)
    }
}

/// A file of a pending batch.
struct StagedFile {
    /// The output of the job that staged it.
    output: String,
    /// Its path now, and its final one.
    staged: String,
    part: String,
    lineage: u64,
    subtask: u32,
    checkpoint: u64,
}

fn list_files(batches: &[Pending<(String, Vec<String>)>]) -> Vec<StagedFile> {
    let files = batches.iter().flat_map(|batch| {
        let Pending { lineage, subtask, checkpoint, staged: (output, names), .. } = batch;
        names.iter().enumerate().map(|(number, name)| StagedFile {
            output: output.clone(),
            staged: names::staged_path(name),
            part: names::part(batch, number),
            lineage: *lineage,
            subtask: *subtask,
            checkpoint: *checkpoint,
        })
    });
    files.collect()
}

fn with_outage_of(client: StoreClient, tolerated_outage: Option<Duration>) -> StoreClient {
    tolerated_outage.map(|outage| client.with_tolerated_outage(outage)).unwrap_or(client)
}

async fn probe(client: &StoreClient) -> Result<()> {
    let path = names::probe_path();
    client.create(&path, &PutPayload::new()).await?;
    client.delete(&[path]).await
}

impl<T> std::fmt::Debug for FileSink<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "FileSink({})", self.location)
    }
}
