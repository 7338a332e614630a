//! A job with a source, keyed state and a file sink, whose operator makes mistakes.
//!
//! A seed makes up a series of deployments and mistakes on a store with faults. `dataflow` is the
//! program, `operator` does the deploying, and `consumer` takes the output and judges it. Whatever
//! happens, the output is exact or the run is refused.

mod consumer;
mod dataflow;
mod operator;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fastrand::Rng;
use tempfile::TempDir;

use crate::dfs::{Conditions, Dfs};
use crate::world::Counts;
use consumer::Consumer;
use operator::Operator;

pub struct Scenario {
    pub dfs: Dfs,
    pub counts: RefCell<Counts>,
    rng: RefCell<Rng>,
    conditions: Conditions,
    /// Whether the output's store can rename. Otherwise the sink uploads each file again.
    has_atomic_rename: bool,
    consumer: RefCell<Consumer>,
    local_root: TempDir,
    local_count: Cell<u32>,
}

impl Scenario {
    pub fn new(seed: u64) -> Rc<Self> {
        let mut rng = Rng::with_seed(seed);
        let conditions = Conditions {
            latency: rng.choice([2, 10, 40]).unwrap(),
            faults: rng.choice([0.0, 0.02, 0.1]).unwrap(),
            stragglers: 0.0,
        };
        let (dfs, has_atomic_rename) = (Dfs::new(rng.u64(..)), rng.u8(..3) > 0);
        Rc::new(Self {
            consumer: Consumer::new(dfs.clone(), has_atomic_rename).into(),
            dfs,
            counts: RefCell::default(),
            rng: rng.into(),
            conditions,
            has_atomic_rename,
            local_root: crate::scratch(),
            local_count: Cell::new(0),
        })
    }

    /// Panics if anything is wrong.
    pub async fn run(self: &Rc<Self>) {
        let mut operator = Operator::new(self);
        operator.make_mistakes().await;
        operator.finish_job().await;
        self.consumer.borrow_mut().take_files();
        self.count("files taken by the consumer", self.consumer.borrow().count_files());
    }

    fn fork_rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }

    fn count(&self, event: &'static str, times: u64) {
        *self.counts.borrow_mut().entry(event).or_default() += times;
    }

    fn create_local_directory(&self) -> std::path::PathBuf {
        self.local_root
            .path()
            .join(self.local_count.replace(self.local_count.get() + 1).to_string())
    }
}
