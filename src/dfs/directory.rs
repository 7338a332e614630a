//! What a DFS in a local directory needs beyond `object_store`.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::location::classify_io_error;
use crate::format::{LogId, Object, ObjectPrefix};
use crate::{Error, ErrorKind, Result};

pub(super) fn sync_parent(file: &Path) -> Result<()> {
    match file.parent() {
        Some(parent) if cfg!(unix) => File::open(parent)
            .and_then(|open| open.sync_all())
            .map_err(|cause| Error::new(ErrorKind::Unavailable, cause).context(parent.display())),
        _ => Ok(()),
    }
}

/// Returns what `parse` makes of the files `depth` levels below `prefix`.
///
/// `object_store`'s listing fails on any entry that is unreadable or has an unusual name, such as
/// `lost+found`. This one reads only the entries that may be tidelog's.
pub(super) fn list<T>(
    root: &Path,
    prefix: &str,
    depth: usize,
    parse: fn(&str, u64) -> Option<T>,
) -> Result<Vec<T>> {
    let (directory, mut parsed) = (root.join(prefix), Vec::new());
    for entry in ignore_missing(&directory, fs::read_dir(&directory))?.into_iter().flatten() {
        let Some(entry) = ignore_missing(&directory, entry)? else { continue };
        let Ok(name) = entry.file_name().into_string() else { continue };
        let path = if prefix.is_empty() { name.clone() } else { format!("{prefix}/{name}") };
        if depth > 1 {
            // The subdirectories are named by generations and writers.
            if name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-') {
                parsed.extend(list(root, &path, depth - 1, parse)?);
            }
        } else if parse(&path, 0).is_some() {
            let metadata = ignore_missing(&entry.path(), fs::metadata(entry.path()))?;
            let file = metadata.filter(fs::Metadata::is_file);
            parsed.extend(file.and_then(|file| parse(&path, file.len())));
        }
    }
    Ok(parsed)
}

/// An entry may be deleted during a listing.
fn ignore_missing<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match result {
        Ok(value) => Ok(Some(value)),
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Ok(None),
        Err(cause) => Err(Error::new(classify_io_error(&cause), cause).context(path.display())),
    }
}

/// `object_store` stages a write as `name#1`, and hides that from listings, so a killed writer's
/// would stay for ever. What cannot be removed only takes space, so errors are ignored.
pub(super) fn remove_stale_files(root: &Path, finished: &dyn Fn(LogId) -> bool) {
    let is_finished = |path: &str| Object::parse(path).and_then(|o| o.log()).is_some_and(finished);
    let generations = [ObjectPrefix::Logs, ObjectPrefix::AllSnapshots]
        .into_iter()
        .flat_map(|directory| children(root, directory.to_string()));
    for generation in generations {
        for writer in children(root, generation.clone()) {
            for file in children(root, writer.clone()) {
                if file.rsplit_once('#').is_some_and(|(object, _)| is_finished(object)) {
                    let _ = fs::remove_file(root.join(file));
                }
            }
            if LogId::of_directory(&writer).is_some_and(finished) {
                let _ = fs::remove_dir(root.join(writer));
                let _ = fs::remove_dir(root.join(&generation));
            }
        }
    }
}

fn children(root: &Path, directory: String) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(root.join(&directory)).into_iter().flatten().flatten();
    entries.map(move |entry| format!("{directory}/{}", entry.file_name().to_string_lossy()))
}
