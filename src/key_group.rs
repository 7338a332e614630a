//! Key groups, the unit of rescaling.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::codec::Key;
use crate::{Error, Result};

/// The most key groups that a job can have, and so its highest parallelism.
pub const MAX_KEY_GROUPS: u32 = 1 << 15;

/// A key group's number.
pub(crate) type Group = u16;

/// The key group of an encoded key: its XXH3-64 hash, scaled to the number of groups.
#[inline]
pub(crate) fn group_of(key: &[u8], key_groups: u32) -> Group {
    ((u128::from(xxhash_rust::xxh3::xxh3_64(key)) * u128::from(key_groups)) >> 64) as Group
}

/// Tells a runtime which subtask a key belongs to.
///
/// ```
/// let mut router = tidelog::Router::new(128, 3)?;
/// assert!(router.subtask("alice")? < 3);
/// # Ok::<(), tidelog::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Router {
    key_groups: u32,
    subtasks: u32,
    encoded: Vec<u8>,
}

impl Router {
    /// For an operator with `subtasks` parallel instances, in a job with that many
    /// [key groups](crate::Job::key_groups).
    pub fn new(key_groups: u32, subtasks: u32) -> Result<Self> {
        Subtask { index: 0, count: subtasks }.check(key_groups)?;
        Ok(Self { key_groups, subtasks, encoded: Vec::new() })
    }

    /// The key group of `key`. It is the same on every machine and in every version.
    #[inline]
    pub fn key_group<K: Key + ?Sized>(&mut self, key: &K) -> Result<u32> {
        self.encoded.clear();
        key.encode_key(&mut self.encoded)?;
        Ok(group_of(&self.encoded, self.key_groups).into())
    }

    /// The index of the subtask that owns `key`.
    #[inline]
    pub fn subtask<K: Key + ?Sized>(&mut self, key: &K) -> Result<u32> {
        Ok(self.key_group(key)? * self.subtasks / self.key_groups)
    }
}

/// One of the parallel instances of an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subtask {
    /// Which one, from 0.
    pub index: u32,
    /// How many there are in the whole job.
    pub count: u32,
}

impl Subtask {
    /// The subtask of an operator that is not parallel.
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// The key groups that it owns, of a job's `key_groups`.
    pub fn key_groups(self, key_groups: u32) -> Range<u32> {
        let start =
            |index: u64| (index * u64::from(key_groups)).div_ceil(self.count.max(1).into()) as u32;
        start(self.index.into())..start(u64::from(self.index) + 1)
    }

    pub(crate) fn groups(self, key_groups: u32) -> Groups {
        let range = self.key_groups(key_groups);
        range.start as Group..range.end as Group
    }

    pub(crate) fn check(self, key_groups: u32) -> Result<()> {
        check_key_groups(key_groups)?;
        if self.index >= self.count {
            Err(Error::invalid(format_args!("there is no {self}: indexes start at 0")))
        } else if self.count > key_groups {
            Err(Error::invalid(format_args!(
                "{} subtasks are more than the job's {key_groups} key groups",
                self.count
            )))
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Subtask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "subtask {} of {}", self.index, self.count)
    }
}

pub(crate) fn check_key_groups(key_groups: u32) -> Result<()> {
    if (1..=MAX_KEY_GROUPS).contains(&key_groups) {
        return Ok(());
    }
    Err(Error::invalid(format_args!("key_groups is {key_groups}, not 1 to {MAX_KEY_GROUPS}")))
}

/// A range of key groups.
pub(crate) type Groups = Range<Group>;

/// The key groups that are in both ranges, if any are.
pub(crate) fn overlap(a: &Groups, b: &Groups) -> Option<Groups> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtasks_own_the_ranges_that_flink_gives_them() {
        let ranges = [0, 1, 2].map(|index| Subtask { index, count: 3 }.key_groups(128));
        assert_eq!(ranges, [0..43, 43..86, 86..128]);
    }

    #[test]
    fn the_router_agrees_with_the_ranges() -> Result<()> {
        for (key_groups, count) in [(128, 1), (128, 15), (128, 77), (7, 7), (MAX_KEY_GROUPS, 999)] {
            let mut router = Router::new(key_groups, count)?;
            for key in 0..2000u64 {
                let owner = Subtask { index: router.subtask(&key)?, count };
                assert!(owner.key_groups(key_groups).contains(&router.key_group(&key)?));
            }
        }
        Ok(())
    }

    #[test]
    fn the_hash_is_fixed() {
        // XXH3-64 of no bytes is 0x2D06800538D394C2, by its specification.
        assert_eq!(group_of(b"", MAX_KEY_GROUPS), 0x2D06 >> 1);
    }
}
