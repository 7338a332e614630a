//! The `value` workload: each event reads a key's payload and writes one with a higher counter.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use slatedb::{Db, WriteBatch};
use tokio::time::Instant;

/// Each write is a round trip to SlateDB's writer task, so events share one.
const BATCH: u64 = 1024;

pub struct Workload {
    db: Arc<Db>,
    keys: u64,
    rate: u64,
    events: u64,
}

impl Workload {
    /// Writes every key once.
    pub async fn load(db: Arc<Db>, keys: u64, rate: u64) -> Result<Self> {
        for first in (0..keys).step_by(BATCH as usize) {
            let mut batch = WriteBatch::new();
            for key in first..keys.min(first + BATCH) {
                batch.put(key.to_be_bytes(), payload(1, key));
            }
            db.write(batch).await?;
        }
        Ok(Self { db, keys, rate, events: 0 })
    }

    pub fn events(&self) -> u64 {
        self.events
    }

    pub async fn feed_until(&mut self, deadline: Instant) -> Result<()> {
        let (start, before) = (Instant::now(), self.events);
        while Instant::now() < deadline {
            let due = match self.rate {
                0 => BATCH,
                rate => before + (start.elapsed().as_secs_f64() * rate as f64) as u64 - self.events,
            };
            if due > 0 {
                self.feed(due.min(BATCH)).await?;
            }
            if due < BATCH {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    }

    async fn feed(&mut self, count: u64) -> Result<()> {
        let mut batch = WriteBatch::new();
        // A read does not see the batch that is being built.
        let mut unwritten = HashMap::with_capacity(count as usize);
        for event in self.events..self.events + count {
            let uniform = (splitmix64(event) >> 11) as f64 / (1u64 << 53) as f64;
            let key = ((uniform * self.keys as f64) as u64).to_be_bytes();
            let counter = match unwritten.get(&key) {
                Some(&counter) => counter,
                None => {
                    let old = self.db.get(key).await?.context("a key is missing")?;
                    u64::from_be_bytes(*old.first_chunk().context("a payload is cut short")?)
                }
            };
            unwritten.insert(key, counter + 1);
            batch.put(key, payload(counter + 1, self.keys + event));
        }
        self.db.write(batch).await?;
        self.events += count;
        Ok(())
    }
}

/// A counter, 48 random bytes, zeros.
fn payload(counter: u64, seed: u64) -> [u8; 100] {
    let mut bytes = [0; 100];
    let words = [counter].into_iter().chain((0..6).map(|word| splitmix64(!(seed * 8 + word))));
    for (chunk, word) in bytes.chunks_exact_mut(8).zip(words) {
        chunk.copy_from_slice(&word.to_be_bytes());
    }
    bytes
}

fn splitmix64(index: u64) -> u64 {
    let x = index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}
