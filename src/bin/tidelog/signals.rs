use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

/// Turns Ctrl-C and SIGTERM into a request to stop. A second one ends the process at once.
#[derive(Clone)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn on_signal() -> Result<Self> {
        let requested = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, requested.clone())?;
            signal_hook::flag::register(signal, requested.clone())?;
        }
        Ok(Self(requested))
    }

    /// Ends the process as failed if it is still there `deadline` after the request, whatever it
    /// is waiting for.
    pub fn exit_after(&self, deadline: Duration) {
        let stop = self.clone();
        thread::spawn(move || {
            while !stop.is_requested() {
                thread::sleep(Duration::from_millis(100));
            }
            thread::sleep(deadline);
            eprintln!(
                "tidelog: no last checkpoint within {deadline:?} of the signal: \
                 run again to go on from the one before"
            );
            std::process::exit(1);
        });
    }

    pub fn flag(&self) -> Arc<AtomicBool> {
        self.0.clone()
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
