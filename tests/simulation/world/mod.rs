//! A job's life, made up from a seed: runs with faults, then one without, and an audit.
//!
//! Throughout, no promised checkpoint is lost (`history`), what is restored equals a model
//! (`state`), and nothing fails without an excuse. In the calm nothing unneeded remains (`audit`).

mod audit;
mod directories;
mod fault_injector;
mod history;
mod run;
mod site;
mod state;
mod tools;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use tidelog::{Error, ErrorKind};
use tokio::task::JoinError;

use crate::dfs::{Conditions, Dfs};
use directories::Directories;
use fault_injector::FaultInjector;
use site::{Site, Source};
pub use state::text;

/// How often each thing happened.
pub type Counts = BTreeMap<&'static str, u64>;

/// Files of someone else's, in and around the job's directories.
const STRANGERS: [&str; 3] = ["a/notes.txt", "a/log/README", "a/snapshots/00000001-0/0/backup"];

pub struct World {
    pub dfs: Dfs,
    pub counts: RefCell<Counts>,
    rng: RefCell<Rng>,
    size: Size,
    conditions: Conditions,
    key_groups: u32,
    retained: u32,
    directories: Directories,
    savepoints: RefCell<Vec<Source>>,
    is_injecting_faults: Cell<bool>,
}

#[derive(Clone, Copy)]
struct Size {
    keys: u32,
    /// The most bytes in a value, changes in a batch, and steps in a run.
    value: usize,
    batch: u32,
    steps: u32,
}

impl World {
    pub fn new(seed: u64) -> Rc<Self> {
        let mut rng = Rng::with_seed(seed);
        let size = match rng.u8(..32) {
            // Several times the memory budget.
            0 => Size { keys: 64, value: 3000, batch: 24, steps: 40 },
            // Enough small runs for a minor compaction.
            1 => Size { keys: 64, value: 40, batch: 2, steps: 250 },
            // Too much for a restore to load into memory.
            2..6 => Size { keys: 40, value: 3000, batch: 16, steps: 24 },
            _ => Size { keys: 12, value: 400, batch: 6, steps: 24 },
        };
        let conditions = Conditions {
            latency: rng.choice([2, 10, 40]).unwrap(),
            faults: rng.choice([0.0, 0.02, 0.05, 0.2]).unwrap(),
            stragglers: rng.choice([0.0, 0.5]).unwrap(),
        };
        Rc::new(Self {
            dfs: Dfs::new(rng.u64(..)),
            counts: RefCell::default(),
            size,
            conditions,
            key_groups: rng.u32(3..=6),
            retained: rng.choice([1, 1, 2, 3]).unwrap(),
            directories: Directories::new(),
            savepoints: RefCell::default(),
            is_injecting_faults: Cell::new(true),
            rng: RefCell::new(rng),
        })
    }

    /// Panics if anything is wrong.
    pub async fn live(self: &Rc<Self>) {
        STRANGERS.iter().for_each(|path| self.dfs.plant(path, "not tidelog's"));
        self.dfs.lock().conditions = self.conditions;
        let (mut injector, mut site) = (FaultInjector::new(self), Site::new(&self.dfs, "a", None));
        injector.run_deployments(&site).await;
        if let Some(source) = injector.source(&site).await {
            site = Site::new(&self.dfs, "b", Some(source));
            injector.run_deployments(&site).await;
        }
        injector.end().await;
        self.is_injecting_faults.set(false);
        audit::audit(self, &site).await;
        let left = self.dfs.objects("a");
        assert!(STRANGERS.iter().all(|path| left.contains_key(*path)), "a stranger's file is gone");
        let shared = self.dfs.lock();
        self.count("requests", shared.trace.len() as u64);
        let faults = shared.trace.iter().filter(|request| request.fault.is_some());
        self.count("requests with a fault", faults.count() as u64);
    }

    fn rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }

    fn count(&self, what: &'static str, times: u64) {
        *self.counts.borrow_mut().entry(what).or_default() += times;
    }

    fn is_injecting_faults(&self) -> bool {
        self.is_injecting_faults.get()
    }

    /// Faults excuse being unavailable or replaced. Nothing excuses damage.
    fn check_excused(&self, site: &Site, cause: &Error) {
        let excused = match cause.kind() {
            ErrorKind::Unavailable | ErrorKind::Fenced | ErrorKind::Closed => true,
            ErrorKind::Invalid => site.claimed.get(),
            _ => false,
        };
        assert!(excused && self.is_injecting_faults(), "a failure has no excuse: {cause:?}");
    }
}

pub fn rethrow(ended: Result<(), JoinError>) {
    if let Err(failure) = ended {
        std::panic::resume_unwind(failure.into_panic());
    }
}
