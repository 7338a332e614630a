//! Readers must see every entry that the writer leaves alone, while its neighbours come and go.

use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::thread;

use super::cases::numbered;
use super::model::{self, Checked, Entry};
use crate::Result;
use crate::store::{Change, StateStore};

pub fn beside_a_writer(checked: &mut Checked) -> Result<()> {
    let steady = numbered(&[], (0..2000).step_by(2));
    checked.load(0, &steady)?;
    checked.apply(0, &[])?;
    let store = &*checked.store;
    thread::scope(|scope| {
        let writer = scope.spawn(|| write(store));
        let read_meanwhile = || {
            while !writer.is_finished() {
                read(store, &steady)?;
            }
            read(store, &steady)
        };
        let reads = thread::scope(|scope| {
            let other = scope.spawn(read_meanwhile);
            read_meanwhile().and(other.join().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        writer.join().unwrap_or_else(|panic| resume_unwind(panic)).and(reads)
    })
}

/// Makes the odd keys grow, shrink and vanish.
fn write(store: &dyn StateStore) -> Result<()> {
    let value = [7; 6000];
    (0..60).try_for_each(|round| {
        let entries = numbered(&[], (1..2000).step_by([2, 30, 6, 100, 14][round % 5]));
        let changes = entries.iter().map(|(key, _)| match round % 4 {
            1 => Change::Delete(key),
            3 => Change::Clear(key),
            _ => Change::Put(key, &value[if round % 5 == 3 { round } else { 5400 + round * 10 }..]),
        });
        store.apply(0, &changes.collect::<Vec<_>>())
    })
}

fn read(store: &dyn StateStore, steady: &[Entry]) -> Result<()> {
    let mut found = Vec::new();
    store.scan(0, &[], &[], &mut |key, value| {
        if key.last().is_none_or(|byte| byte % 2 == 0) {
            found.push((key.to_vec(), value.to_vec()));
        }
        ControlFlow::Continue(())
    })?;
    model::compare(&found, steady.iter().map(|(key, value)| (key, value)))?;
    steady.iter().step_by(13).try_for_each(|(key, value)| model::get(store, 0, key, Some(value)))
}
