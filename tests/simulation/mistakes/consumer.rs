//! Takes committed files out of the output, and checks every line.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::dataflow::{KEY_COUNT, RECORD_COUNT};
use crate::dfs::Dfs;

pub struct Consumer {
    dfs: Dfs,
    /// Without an atomic rename, a file that is taken during its commit may appear again.
    is_each_file_unique: bool,
    files: BTreeMap<String, Bytes>,
    /// The numbers of the records, by the deliberate roll-back that they came after.
    records: BTreeMap<u64, BTreeSet<u64>>,
}

impl Consumer {
    pub fn new(dfs: Dfs, is_each_file_unique: bool) -> Self {
        Self { dfs, is_each_file_unique, files: BTreeMap::new(), records: BTreeMap::new() }
    }

    pub fn count_files(&self) -> u64 {
        self.files.len() as u64
    }

    pub fn take_files(&mut self) {
        let parts = self.dfs.objects("output").into_keys();
        for path in parts.filter(|path| path.starts_with("output/part-")) {
            let bytes = self.dfs.read(&path);
            self.dfs.remove(&path);
            match self.files.insert(path.clone(), bytes.clone()) {
                None => {
                    str::from_utf8(&bytes).unwrap().lines().for_each(|line| self.check_line(line))
                }
                Some(earlier) => {
                    assert!(!self.is_each_file_unique && earlier == bytes, "{path} is repeated");
                }
            }
        }
    }

    fn check_line(&mut self, line: &str) {
        let fields: Vec<u64> = line.split(' ').map(|field| field.parse().unwrap()).collect();
        let [roll_back, number, count] = fields[..] else { panic!("the line {line:?} is torn") };
        assert_eq!(count, number / KEY_COUNT + 1, "record {number} has a wrong count");
        let is_new = self.records.entry(roll_back).or_default().insert(number);
        assert!(is_new, "record {number} is repeated after roll-back {roll_back}");
    }

    /// Checks the output of a run that has reached the end of its input after `roll_back`.
    pub fn check_complete(&mut self, roll_back: u64) {
        self.take_files();
        let own = self.records.get(&roll_back).cloned().unwrap_or_default();
        let first = own.first().copied().unwrap_or(RECORD_COUNT);
        assert!(
            own.into_iter().eq(first..RECORD_COUNT),
            "records are lost after roll-back {roll_back}"
        );
        let is_delivered = |number| self.records.values().any(|records| records.contains(&number));
        assert!((0..first).all(is_delivered), "records are lost before roll-back {roll_back}");
    }
}
