//! Where checkpoints, savepoints and output are kept, and how to reach it.

mod cloud;
mod failure;
mod parse;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::prefix::PrefixStore;

use crate::{Error, ErrorKind, Result};
use cloud::{Bucket, Cloud};
pub(crate) use failure::{Phase, classify_io_error, convert_error};

/// The idle timeout of stores other than the clouds. One may buffer a whole download, and so show
/// no progress.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// A directory, a prefix in a cloud bucket, or a prefix in any [`ObjectStore`].
///
/// | Text | Meaning | Cargo feature |
/// |---|---|---|
/// | `some/directory`, `file:///some/directory` | a directory; every write is synced | |
/// | `s3://bucket/prefix` | S3, set up by the `AWS_*` environment variables | `aws` |
/// | `gs://bucket/prefix` | Google Cloud Storage, by `GOOGLE_*` | `gcp` |
/// | `az://container/prefix` | Azure Blob Storage, by `AZURE_*` | `azure` |
///
/// Making a location never fails and touches nothing: [`connect`](Self::connect) reports what is
/// wrong with it. A [`Path`] is always a directory, whatever it looks like.
///
/// ```
/// use tidelog::Location;
///
/// let orders = Location::from("s3://bucket/jobs").join("orders");
/// assert_eq!(orders.to_string(), "s3://bucket/jobs/orders");
/// ```
#[derive(Clone)]
pub struct Location {
    /// What the user wrote, less any secret.
    name: String,
    place: Place,
    has_atomic_rename: bool,
}

pub(crate) struct Connection {
    pub store: Arc<dyn ObjectStore>,
    /// How long a request may make no progress.
    pub idle_timeout: Duration,
}

/// The cheapest operation that gives an object a second name and never shows a part of it there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AtomicMove {
    /// It also removes the first name in the same step.
    Rename,
    Copy,
    /// A download and a put. Azure's copy may be asynchronous, and that of HDFS writes in place.
    Upload,
}

#[derive(Clone)]
enum Place {
    Directory(PathBuf),
    Cloud(Bucket, ObjectPath),
    Store(Arc<dyn ObjectStore>, ObjectPath),
    /// Holds the reason, for `connect` to report.
    Invalid(String),
}

/// What the caller of [`Location::connect`] is going to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Use what is there. A missing directory is an error.
    Read,
    /// Store something. A missing directory is created.
    Write,
}

impl Location {
    /// A prefix in a store of your own, such as HDFS or memory.
    ///
    /// The store must honour [`PutMode::Create`](object_store::PutMode::Create), and a put that
    /// has returned must be durable.
    pub fn from_store(store: Arc<dyn ObjectStore>, prefix: impl Into<ObjectPath>) -> Self {
        let prefix = prefix.into();
        Self::new(format!("{store}/{prefix}"), Place::Store(store, prefix))
    }

    /// Declares that the store's [`rename`](object_store::ObjectStoreExt::rename) is atomic and
    /// durable, as that of HDFS is. A [file sink](crate::connect::FileSink) then commits a file by
    /// renaming it, and not by uploading it again.
    #[must_use]
    pub fn with_atomic_rename(self) -> Self {
        Self { has_atomic_rename: true, ..self }
    }

    fn new(name: String, place: Place) -> Self {
        Self { name, place, has_atomic_rename: false }
    }

    pub(crate) fn atomic_move(&self) -> AtomicMove {
        match &self.place {
            Place::Directory(_) => AtomicMove::Rename,
            Place::Store(..) if self.has_atomic_rename => AtomicMove::Rename,
            Place::Cloud(Bucket { cloud: Cloud::Aws | Cloud::Gcp, .. }, _) => AtomicMove::Copy,
            _ => AtomicMove::Upload,
        }
    }

    /// Returns a name that does not depend on the working directory. It touches no storage.
    pub(crate) fn absolute_name(&self) -> String {
        match self.folder().and_then(|path| std::path::absolute(path).ok()) {
            Some(path) => path.components().collect::<PathBuf>().display().to_string(),
            None => self.name.trim_end_matches('/').to_owned(),
        }
    }

    /// Refuses text that is not a valid location. It touches no storage, and its message has no
    /// secret from the text.
    pub fn check(&self) -> Result<()> {
        match &self.place {
            Place::Invalid(reason) => Err(self.invalid_error(reason)),
            _ => Ok(()),
        }
    }

    fn invalid_error(&self, reason: &str) -> Error {
        Error::invalid(format_args!("location \"{self}\": {reason}"))
    }

    /// The subdirectory `name`, which may have several levels but no `.` or `..`.
    #[must_use]
    pub fn join(&self, name: &str) -> Location {
        let place = match ObjectPath::parse(name) {
            Ok(child) => self.place.clone().join(&child),
            Err(error) => Place::Invalid(error.to_string()),
        };
        let name = format!("{}/{name}", self.name.trim_end_matches('/'));
        Self { name, place, has_atomic_rename: self.has_atomic_rename }
    }

    /// The path, if this is a plain directory or a `file://` URL.
    pub fn folder(&self) -> Option<&Path> {
        match &self.place {
            Place::Directory(directory) => Some(directory),
            _ => None,
        }
    }

    /// A store whose root is this location.
    ///
    /// Each call builds a new cloud client with a connection pool of its own. It sends no request,
    /// so wrong credentials or a missing bucket show at the first use.
    ///
    /// This blocks on the file system, for a cloud too (certificates, key files). In async code,
    /// call it through [`tokio::task::spawn_blocking`].
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the location or the cloud's settings make no sense, and
    /// [`Refused`](ErrorKind::Refused) if the directory is missing or cannot be created.
    pub fn connect(&self, access: Access) -> Result<Arc<dyn ObjectStore>> {
        self.open(access, true).map(|connection| connection.store)
    }

    /// Like [`Self::connect`], for a caller that applies the idle timeout itself.
    pub(crate) fn connect_without_timeout(&self, access: Access) -> Result<Connection> {
        self.open(access, false)
    }

    fn open(&self, access: Access, has_timeout: bool) -> Result<Connection> {
        let (store, prefix, idle_timeout) = match &self.place {
            Place::Directory(directory) => {
                let store = self.open_directory(directory, access)?;
                return Ok(Connection { store, idle_timeout: DEFAULT_IDLE_TIMEOUT });
            }
            Place::Cloud(bucket, prefix) => {
                let connection = bucket.connect(has_timeout).map_err(|e| e.context(self))?;
                (connection.store, prefix, connection.idle_timeout)
            }
            Place::Store(store, prefix) => (store.clone(), prefix, DEFAULT_IDLE_TIMEOUT),
            Place::Invalid(reason) => return Err(self.invalid_error(reason)),
        };
        Ok(Connection { store: Arc::new(PrefixStore::new(store, prefix.clone())), idle_timeout })
    }

    fn open_directory(&self, directory: &Path, access: Access) -> Result<Arc<dyn ObjectStore>> {
        let refused = |why: &str| Error::new(ErrorKind::Refused, why).context(self);
        match fs::metadata(directory) {
            Ok(found) if found.is_dir() => {}
            Ok(_) => return Err(refused("not a directory")),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::new(classify_io_error(&error), error).context(self));
            }
            Err(_) if access == Access::Read => return Err(refused("no such directory")),
            Err(_) => create_synced(directory)
                .map_err(|error| refused(&format!("cannot create the directory: {error}")))?,
        }
        // Emptied directories stay. The store's automatic cleanup can remove a directory that a put
        // has just created: that put fails, or creates it again without syncing its parent.
        let store = LocalFileSystem::new_with_prefix(directory)
            .map_err(|e| convert_error(self, &e, Phase::Starting))?;
        Ok(Arc::new(store.with_fsync(true)))
    }
}

/// Creates `directory` and its missing ancestors so that they survive a power failure.
fn create_synced(directory: &Path) -> io::Result<()> {
    let directory = std::path::absolute(directory)?;
    let missing = directory.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(&directory)?;
    // Only Unix can sync a directory.
    if cfg!(unix) {
        for parent in directory.ancestors().skip(1).take(missing) {
            File::open(parent)?.sync_all()?;
        }
    }
    Ok(())
}

impl Place {
    fn directory(path: PathBuf) -> Self {
        if path.as_os_str().is_empty() {
            return Self::Invalid("it is empty; give a directory or a URL".into());
        }
        Self::Directory(path)
    }

    fn join(mut self, child: &ObjectPath) -> Self {
        match &mut self {
            Self::Directory(directory) => directory.push(child.as_ref()),
            Self::Cloud(_, prefix) | Self::Store(_, prefix) => {
                *prefix = prefix.parts().chain(child.parts()).collect();
            }
            Self::Invalid(_) => {}
        }
        self
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

// Not derived: a store's own `Debug` may print its credentials.
impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Location").field(&self.name).finish()
    }
}

impl FromStr for Location {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.into())
    }
}

impl From<&str> for Location {
    fn from(text: &str) -> Self {
        parse::location(text)
    }
}

impl From<String> for Location {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<PathBuf> for Location {
    fn from(directory: PathBuf) -> Self {
        Self::new(directory.display().to_string(), Place::directory(directory))
    }
}

impl From<&Path> for Location {
    fn from(directory: &Path) -> Self {
        directory.to_path_buf().into()
    }
}

impl From<&PathBuf> for Location {
    fn from(directory: &PathBuf) -> Self {
        directory.clone().into()
    }
}

impl From<&Location> for Location {
    fn from(location: &Location) -> Self {
        location.clone()
    }
}
