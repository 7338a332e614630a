//! What one job has promised and restored, and whether the two agree.

use std::collections::BTreeMap;

use tidelog::CheckpointName;

use super::state::State;

#[derive(Default)]
pub struct History {
    /// What each checkpoint that was begun has to hold, should it complete.
    pub contents: BTreeMap<CheckpointName, State>,
    /// The checkpoints that sinks may have committed, since they were reported complete or were
    /// restored, and the first generation that did so.
    promised: BTreeMap<CheckpointName, u64>,
    /// Which of the job's own checkpoints each generation restored.
    restored: BTreeMap<u64, Option<CheckpointName>>,
    /// What readers took for the newest checkpoint, and all that was promised when they began.
    read: Vec<(CheckpointName, Vec<CheckpointName>)>,
}

/// The generations that were asked to go back, and to where.
pub type GoneBack = BTreeMap<u64, CheckpointName>;

impl History {
    pub fn promise(&mut self, checkpoint: CheckpointName, generation: u64) {
        let first = self.promised.entry(checkpoint).or_insert(generation);
        *first = generation.min(*first);
    }

    pub fn started(&mut self, generation: u64, from: Option<CheckpointName>) {
        self.restored.insert(generation, from);
        from.into_iter().for_each(|checkpoint| self.promise(checkpoint, generation));
    }

    /// Another job has started from this checkpoint, after this one's end.
    pub fn followed_by(&mut self, from: CheckpointName) {
        let oldest = self.restored.entry(u64::MAX).or_insert(Some(from));
        *oldest = Some(from).min(*oldest);
    }

    pub fn read(&mut self, newest: CheckpointName, promised_before: Vec<CheckpointName>) {
        self.read.push((newest, promised_before));
    }

    /// Oldest first.
    pub fn promised(&self) -> Vec<CheckpointName> {
        self.promised.keys().copied().collect()
    }

    /// The promises that bind `generation`: all of earlier ones, whenever they were made, but for
    /// those that the user gave up.
    pub fn binding(&self, generation: u64, gone_back: &GoneBack) -> Vec<CheckpointName> {
        let given_up = |checkpoint: &CheckpointName| {
            let mut between = gone_back.range(checkpoint.generation + 1..=generation);
            between.any(|(_, target)| target < checkpoint)
        };
        let earlier = self.promised.iter().filter(|&(_, &by)| by < generation);
        earlier.map(|(&checkpoint, _)| checkpoint).filter(|c| !given_up(c)).collect()
    }

    /// Those that must still be restorable, since too few were even begun after them.
    pub fn surely_retained(&self, count: usize, gone_back: &GoneBack) -> Vec<CheckpointName> {
        let mut binding = self.binding(u64::MAX, gone_back);
        binding.retain(|checkpoint| self.contents.range(checkpoint..).count() <= count);
        binding
    }

    pub fn check_nothing_lost(&self, gone_back: &GoneBack) {
        for (&generation, &restored) in &self.restored {
            let owed = self.binding(generation, gone_back).pop();
            assert!(
                restored >= owed,
                "a checkpoint is lost: generation {generation} restored {restored:?}, not {owed:?}"
            );
        }
        let binding = self.binding(u64::MAX, gone_back);
        for (newest, promised) in &self.read {
            let owed = promised.iter().rfind(|checkpoint| binding.contains(checkpoint));
            assert!(Some(newest) >= owed, "a reader took {newest} for the newest, not {owed:?}");
        }
    }
}
