//! A store in memory that cannot copy-if-absent, and that can be down.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use futures::stream::BoxStream;
use tidelog::Location;
use tidelog::object_store::memory::InMemory;
use tidelog::object_store::path::Path;
use tidelog::object_store::*;

#[derive(Debug, Default)]
pub struct Bucket {
    store: InMemory,
    /// Puts and copies take effect, and report a failure.
    pub is_down: AtomicBool,
    pub listings: AtomicU64,
}

impl Bucket {
    pub fn at(self: &Arc<Self>) -> Location {
        Location::from_store(self.clone(), "")
    }

    /// What the files directly in `directory` hold, in the order of their names.
    pub async fn text(&self, directory: &str) -> String {
        let mut text = Vec::new();
        for file in self.store.list_with_delimiter(Some(&directory.into())).await.unwrap().objects {
            text.extend(self.store.get(&file.location).await.unwrap().bytes().await.unwrap());
        }
        String::from_utf8(text).unwrap()
    }

    fn reply<T>(&self, reply: Result<T>) -> Result<T> {
        let lost = Error::Generic { store: "bucket", source: "the reply was lost".into() };
        if self.is_down.load(Relaxed) { Err(lost) } else { reply }
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("output")
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(&self, to: &Path, data: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.reply(self.store.put_opts(to, data, how).await)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, how: CopyOptions) -> Result<()> {
        if how.mode == CopyMode::Create {
            return Err(Error::NotSupported { source: "copy-if-not-exists".into() });
        }
        self.reply(self.store.copy_opts(from, to, how).await)
    }

    async fn list_with_delimiter(&self, directory: Option<&Path>) -> Result<ListResult> {
        self.listings.fetch_add(1, Relaxed);
        self.store.list_with_delimiter(directory).await
    }

    fn list(&self, directory: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.listings.fetch_add(1, Relaxed);
        self.store.list(directory)
    }

    async fn get_opts(&self, from: &Path, how: GetOptions) -> Result<GetResult> {
        self.store.get_opts(from, how).await
    }

    fn delete_stream(
        &self,
        files: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(files)
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(Error::NotSupported { source: "multipart uploads".into() })
    }
}
