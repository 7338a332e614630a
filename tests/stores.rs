//! The local stores: their contract, their use of disk, and their errors.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tidelog::store::{Change, File, Memory, OpenStore, Sled, StateStore, Visitor, conformance};
use tidelog::{ErrorKind, Result};

#[test]
fn memory_conforms() -> Result<()> {
    conformance::check(&Memory)
}

#[test]
fn sled_conforms() -> Result<()> {
    conformance::check(&Sled)
}

#[test]
fn file_conforms() -> Result<()> {
    conformance::check(&File)
}

#[cfg(feature = "fjall")]
#[test]
fn fjall_conforms() -> Result<()> {
    conformance::check(&tidelog::store::Fjall)
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    IgnoresFrom,
    IgnoresBreak,
    ForgetsDeletes,
    HidesEmptyValues,
    NarrowsPartitions,
}

struct Broken(Fault, Box<dyn StateStore>);

impl OpenStore for Fault {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(Broken(*self, Memory.open(directory, memory)?)))
    }
}

impl StateStore for Broken {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let value = self.1.get(partition, key)?;
        Ok(value.filter(|value| self.0 != Fault::HidesEmptyValues || !value.is_empty()))
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        let from = if self.0 == Fault::IgnoresFrom { &[] } else { from };
        self.1.scan(partition, prefix, from, &mut |key, value| match visit(key, value) {
            _ if self.0 == Fault::IgnoresBreak => ControlFlow::Continue(()),
            flow => flow,
        })
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        let mut batch = batch.to_vec();
        batch.retain(|it| self.0 != Fault::ForgetsDeletes || !matches!(it, Change::Delete(_)));
        let mask = if self.0 == Fault::NarrowsPartitions { 0xffff } else { u32::MAX };
        self.1.apply(partition & mask, &batch)
    }
}

#[test]
fn conformance_says_what_a_broken_store_gets_wrong() {
    for (fault, report) in [
        (Fault::IgnoresFrom, "prefixes: scan of [] from [00, 00] in partition 0: found [00] = []"),
        (Fault::IgnoresBreak, "wide clears: scan of [62] from [] in partition 0: found"),
        (Fault::ForgetsDeletes, "partitions: scan of [] from [] in partition 0: found [00] ="),
        (Fault::HidesEmptyValues, "prefixes: get of [01] in partition 0: found nothing"),
        (Fault::NarrowsPartitions, "partitions: scan of [] from [] in partition 0: found"),
    ] {
        let error = conformance::check(&fault).unwrap_err().to_string();
        assert!(error.starts_with(report), "{error}");
    }
}

fn stores_on_disk() -> Vec<&'static dyn OpenStore> {
    vec![
        &Sled,
        &File,
        #[cfg(feature = "fjall")]
        &tidelog::store::Fjall,
    ]
}

#[test]
fn a_directory_that_cannot_be_used_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for open in stores_on_disk() {
        let error = open.open(file.path(), 1 << 20).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Local);
        assert!(error.to_string().starts_with(file.path().to_str().unwrap()), "{error}");
    }
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let paths = paths.filter(|path| !path.is_symlink());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn put_all(store: &dyn StateStore, partition: u32, keys: impl Iterator<Item = u32>, value: &[u8]) {
    let keys: Vec<_> = keys.map(u32::to_be_bytes).collect();
    let batch: Vec<_> = keys.iter().map(|key| Change::Put(key, value)).collect();
    store.apply(partition, &batch).unwrap();
}

/// Bytes that do not compress.
fn noise(seed: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    bytes
}

/// 100 MB pass through 1 MB of state, in tables that are written once and then deleted.
#[test]
fn the_space_of_deleted_tables_is_reused() {
    for open in [&Sled as &dyn OpenStore, &File] {
        let directory = tempfile::tempdir().unwrap();
        let store = open.open(directory.path(), 64 << 10).unwrap();
        for table in 0..300u32 {
            let bytes = noise(table, 333_000);
            let values = (0..).zip(bytes.chunks(store.value_len()));
            let values = Vec::from_iter(
                values.map(|(index, value)| ([table, index].map(u32::to_be_bytes), value)),
            );
            let batch = values.iter().map(|(key, value)| Change::Put(key.as_flattened(), value));
            store.apply(0, &Vec::from_iter(batch)).unwrap();
            store.apply(0, &[Change::Clear(&table.wrapping_sub(3).to_be_bytes())]).unwrap();
        }
        let bytes: u64 =
            files(directory.path()).iter().flat_map(fs::metadata).map(|it| it.len()).sum();
        assert!(bytes < 40 << 20, "{bytes} bytes on disk");
    }
}

#[test]
fn damage_to_sleds_files_is_an_error_and_never_a_wrong_value() {
    use std::io::{Seek, SeekFrom, Write};

    let directory = tempfile::tempdir().unwrap();
    let store = Sled.open(directory.path(), 64 << 10).unwrap();
    let (keys, value) = (0..30_000, noise(7, 1000));
    put_all(&*store, 0, keys.clone(), &value);
    for path in files(directory.path()) {
        let mut file = fs::File::options().write(true).open(path).unwrap();
        for offset in (0..file.metadata().unwrap().len()).step_by(50_021) {
            file.seek(SeekFrom::Start(offset)).unwrap();
            file.write_all(&[0xa5; 64]).unwrap();
        }
    }

    let mut errors = Vec::new();
    for key in keys.step_by(7) {
        match store.get(0, &key.to_be_bytes()) {
            Ok(found) => assert_eq!(found.as_deref(), Some(&value[..])),
            Err(error) => errors.push(error),
        }
    }
    assert!(!errors.is_empty());
    errors.push(store.scan(0, &[], &[], &mut |_, _| ControlFlow::Continue(())).unwrap_err());
    errors.push(store.apply(0, &[Change::Clear(&[])]).unwrap_err());
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Local);
        assert!(error.to_string().starts_with(directory.path().to_str().unwrap()), "{error}");
    }
}
