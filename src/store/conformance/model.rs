//! A store beside the plain map that it must agree with.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use crate::store::{Change, StateStore};
use crate::{Error, ErrorKind, Result};

pub type Entry = (Vec<u8>, Vec<u8>);

pub struct Checked {
    pub store: Box<dyn StateStore>,
    model: BTreeMap<u32, BTreeMap<Vec<u8>, Vec<u8>>>,
}

impl Checked {
    pub fn new(store: Box<dyn StateStore>) -> Self {
        Self { store, model: BTreeMap::new() }
    }

    pub fn apply(&mut self, partition: u32, batch: &[Change]) -> Result<()> {
        let model = self.model.entry(partition).or_default();
        for &change in batch {
            match change {
                Change::Put(key, value) => drop(model.insert(key.to_vec(), value.to_vec())),
                Change::Delete(key) => drop(model.remove(key)),
                Change::Clear(prefix) => model.retain(|key, _| !key.starts_with(prefix)),
            }
        }
        self.store.apply(partition, batch)
    }

    pub fn load(&mut self, partition: u32, entries: &[Entry]) -> Result<()> {
        self.model.entry(partition).or_default().extend(entries.iter().cloned());
        let entries: Vec<_> = entries.iter().map(|(key, value)| (&key[..], &value[..])).collect();
        self.store.load(partition, &entries)
    }

    pub fn get(&self, partition: u32, key: &[u8]) -> Result<()> {
        let expected = self.model.get(&partition).and_then(|model| model.get(key));
        get(&*self.store, partition, key, expected.map(|value| &value[..]))
    }

    /// Scans, and asks the store to stop after `limit` entries.
    pub fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], limit: usize) -> Result<()> {
        let mut found = Vec::new();
        self.store.scan(partition, prefix, from, &mut |key, value| {
            found.push((key.to_vec(), value.to_vec()));
            if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        let entries = self.model.get(&partition).into_iter().flatten();
        let expected = entries.filter(|(key, _)| key.starts_with(prefix) && key[..] >= *from);
        compare(&found, expected.take(limit)).map_err(|error| {
            let (prefix, from) = (show(prefix), show(from));
            error.context(format_args!("scan of {prefix} from {from} in partition {partition}"))
        })
    }

    pub fn scan_all(&self, partition: u32) -> Result<()> {
        self.scan(partition, &[], &[], usize::MAX)
    }
}

pub fn get(store: &dyn StateStore, partition: u32, key: &[u8], value: Option<&[u8]>) -> Result<()> {
    let found = store.get(partition, key)?;
    if found.as_deref() == value {
        return Ok(());
    }
    let difference = differs(found.as_deref().map(show), value.map(show));
    Err(difference.context(format_args!("get of {} in partition {partition}", show(key))))
}

pub fn compare<'a>(
    found: &'a [Entry],
    mut expected: impl Iterator<Item = (&'a Vec<u8>, &'a Vec<u8>)>,
) -> Result<()> {
    let mut found = found.iter().map(|(key, value)| (key, value));
    let show = |(key, value): (&Vec<u8>, &Vec<u8>)| format!("{} = {}", show(key), show(value));
    loop {
        match (found.next(), expected.next()) {
            (None, None) => return Ok(()),
            (found, expected) if found == expected => {}
            (found, expected) => return Err(differs(found.map(show), expected.map(show))),
        }
    }
}

fn differs(found: Option<String>, expected: Option<String>) -> Error {
    let [found, expected] = [found, expected].map(|text| text.unwrap_or_else(|| "nothing".into()));
    Error::new(ErrorKind::Local, format_args!("found {found}, expected {expected}"))
}

fn show(bytes: &[u8]) -> String {
    match bytes.split_at_checked(16) {
        Some((start, [_, ..])) => format!("{start:02x?}... ({} bytes)", bytes.len()),
        _ => format!("{bytes:02x?}"),
    }
}
