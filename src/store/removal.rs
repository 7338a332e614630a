//! Removes what earlier processes left on a thread, since that takes time in step with their state.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

/// Its drop waits for the removal. What cannot be removed only takes space until the next start,
/// so errors are ignored.
pub(super) struct Removal(Option<JoinHandle<()>>);

impl Removal {
    pub fn start(directories: Vec<PathBuf>) -> Self {
        if directories.is_empty() {
            return Self(None);
        }
        let remove_all = move || directories.iter().for_each(|path| remove_directory(path));
        Self(thread::Builder::new().name("tidelog-remove".into()).spawn(remove_all).ok())
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

/// Subdirectories go first, so that an interrupted removal leaves the lock file by which the next
/// process recognizes the directory. A symbolic link is not followed.
fn remove_directory(path: &Path) {
    let entries = fs::read_dir(path).ok().filter(|_| !path.is_symlink());
    for entry in entries.into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    let _ = fs::remove_dir_all(path);
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_removal_deletes_trees_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let [abandoned, link, other] =
            ["abandoned", "link", "other"].map(|it| root.path().join(it));
        for directory in [&abandoned, &other] {
            fs::create_dir_all(directory.join("store")).unwrap();
            fs::write(directory.join("store/table"), "data").unwrap();
        }
        for path in [&link, &abandoned.join("link")] {
            std::os::unix::fs::symlink(&other, path).unwrap();
        }
        drop(Removal::start(vec![abandoned.clone(), link.clone()]));
        assert!(!abandoned.exists() && !link.is_symlink());
        assert!(other.join("store/table").exists());
    }
}
