//! A store in memory whose requests can be made to fail, and whose copy is not atomic.

use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tidelog::Location;
use tidelog::object_store::memory::InMemory;
use tidelog::object_store::path::Path;
use tidelog::object_store::*;

type FaultFn = dyn FnMut(&str) -> Option<&'static str> + Send;

#[derive(Default)]
pub struct FaultyStore {
    pub objects: InMemory,
    get_fault: Mutex<Option<Box<FaultFn>>>,
}

impl FaultyStore {
    pub fn location(self: &Arc<Self>, prefix: &str) -> Location {
        Location::from_store(self.clone(), prefix)
    }

    /// `get_fault` gets the path of each put, get and copy, and returns the text of its error.
    pub fn inject_fault(
        &self,
        get_fault: impl FnMut(&str) -> Option<&'static str> + Send + 'static,
    ) {
        *self.get_fault.lock() = Some(Box::new(get_fault));
    }

    pub async fn list_paths(&self) -> Vec<Path> {
        self.objects.list(None).map_ok(|object| object.location).try_collect().await.unwrap()
    }

    pub async fn delete_all(&self) {
        for path in self.list_paths().await {
            self.objects.delete(&path).await.unwrap();
        }
    }

    fn check(&self, path: &Path) -> Result<()> {
        let fault = self.get_fault.lock().as_mut().and_then(|get_fault| get_fault(path.as_ref()));
        fault.map_or(Ok(()), |text| Err(Error::Generic { store: "faulty", source: text.into() }))
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.check(path)?;
        self.objects.put_opts(path, data, opts).await
    }

    async fn get_opts(&self, path: &Path, opts: GetOptions) -> Result<GetResult> {
        if !opts.head {
            self.check(path)?;
        }
        self.objects.get_opts(path, opts).await
    }

    /// Writes to the final name as it goes, as HDFS does. A fault strikes half way.
    async fn copy_opts(&self, from: &Path, to: &Path, opts: CopyOptions) -> Result<()> {
        let bytes = self.objects.get(from).await?.bytes().await?;
        let mode = if opts.mode == CopyMode::Create { PutMode::Create } else { PutMode::Overwrite };
        self.objects.put_opts(to, bytes.slice(..bytes.len() / 2).into(), mode.into()).await?;
        self.check(to)?;
        self.objects.put(to, bytes.into()).await.map(drop)
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.objects.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.objects.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.objects.list_with_delimiter(prefix).await
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(Error::NotSupported { source: "multipart uploads".into() })
    }
}

impl std::fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("faulty")
    }
}

impl std::fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("FaultyStore")
    }
}
