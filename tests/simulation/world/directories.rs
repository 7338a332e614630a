//! The local directories of a cluster. A process finds a new one, or any earlier process's, in any
//! state.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use tempfile::TempDir;

use super::World;

pub struct Directories {
    root: TempDir,
    made: Cell<usize>,
    free: RefCell<Vec<PathBuf>>,
}

impl Directories {
    pub fn new() -> Self {
        Self { root: crate::scratch(), made: Cell::new(0), free: RefCell::default() }
    }

    pub fn empty(&self) -> PathBuf {
        self.root.path().join(self.made.replace(self.made.get() + 1).to_string())
    }

    pub fn take(&self, world: &World) -> PathBuf {
        let (mut free, mut rng) = (self.free.borrow_mut(), world.rng());
        if free.is_empty() || rng.u8(..4) == 0 {
            return self.empty();
        }
        let index = rng.usize(..free.len());
        let directory = free.swap_remove(index);
        world.count("local directories used again", 1);
        if rng.u8(..3) == 0 {
            world.count("local files damaged", damage(&directory, &mut rng));
        }
        directory
    }

    pub fn give_back(&self, directories: Vec<PathBuf>) {
        self.free.borrow_mut().extend(directories);
    }
}

/// Deletes, truncates or garbles the tables in a local directory's store, and says how many there
/// were.
fn damage(directory: &Path, rng: &mut Rng) -> u64 {
    let entries = walkdir::WalkDir::new(directory).min_depth(3).sort_by_file_name();
    let files = Vec::from_iter(entries.into_iter().flatten().map(|entry| entry.into_path()));
    for file in &files {
        let mut bytes = fs::read(file).unwrap();
        let Some(at) = rng.choice(0..bytes.len()) else { continue };
        match rng.u8(..4) {
            3 => {}
            0 => fs::remove_file(file).unwrap(),
            1 => fs::write(file, &bytes[..at]).unwrap(),
            _ => {
                bytes[at] ^= 1;
                fs::write(file, bytes).unwrap();
            }
        }
    }
    files.len() as u64
}
