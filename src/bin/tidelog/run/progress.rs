//! What one process has done: a bar on a terminal, and the closing summary.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use parking_lot::Mutex;
use tidelog::{ByteSize, Stats};

pub struct Progress {
    /// Counts blocks. It is hidden unless standard error is a terminal.
    bar: ProgressBar,
    words: Arc<AtomicU64>,
    started: Instant,
    latencies_us: Mutex<Histogram<u64>>,
}

impl Progress {
    pub fn new(has_end: bool) -> Result<Self> {
        let words = Arc::<AtomicU64>::default();
        let read = words.clone();
        let template = if has_end { "{bar:30} {percent:>3}%" } else { "{spinner}" };
        let style = ProgressStyle::with_template(&format!("{template} {{words}} words{{msg}}"))?;
        let style =
            style.with_key("words", move |_: &ProgressState, out: &mut dyn std::fmt::Write| {
                let _ = write!(out, "{}", HumanCount(read.load(Ordering::Relaxed)));
            });
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self {
            bar,
            words,
            started: Instant::now(),
            latencies_us: Mutex::new(Histogram::new(3)?),
        })
    }

    /// Adds `blocks` to what this process has to read, of which earlier runs have read `done`.
    pub fn add_share(&self, done: u64, blocks: u64) {
        self.bar.inc_length(blocks);
        self.bar.inc(done);
    }

    pub fn add_block(&self) {
        self.bar.inc(1);
    }

    pub fn add_words(&self, count: usize) {
        self.words.fetch_add(count as u64, Ordering::Relaxed);
    }

    pub fn add_checkpoint(&self, id: u64, latency: Duration) {
        // It grows to fit any value.
        let _ = self.latencies_us.lock().record(latency.as_micros() as u64);
        self.bar.set_message(format!(", checkpoint {id} in {latency:.1?}"));
    }

    pub fn summarize(&self, stats: &Stats, output: &str) -> Result<()> {
        self.bar.finish_and_clear();
        let (words, seconds) =
            (self.words.load(Ordering::Relaxed), self.started.elapsed().as_secs_f64());
        let latencies = self.latencies_us.lock();
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0]
            .map(|quantile| latencies.value_at_quantile(quantile) as f64 / 1000.0);
        let summary = format!(
            "words             {words} in {seconds:.2} s, {:.0} a second\n\
             checkpoints       {}, latency p50 {p50:.1} ms, p90 {p90:.1} ms, p99 {p99:.1} ms, max {max:.1} ms\n\
             materializations  {}\n\
             log               {} written, {} truncated\n\
             output            {output}",
            words as f64 / seconds,
            latencies.len(),
            stats.materializations,
            ByteSize(stats.log_bytes_uploaded),
            ByteSize(stats.log_bytes_truncated),
        );
        Ok(writeln!(std::io::stdout(), "{summary}")?)
    }
}
