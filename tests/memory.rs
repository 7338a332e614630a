//! The memory budget holds with the system's allocator: peak RSS is at most 1.25 times the budget,
//! plus 64 MiB, plus three times the largest value. Each case runs in a process of its own.
//!
//! With `TIDELOG_FULL_SIZE` set, budgets and states are four times as large.

#![cfg(target_os = "linux")]

use std::process::Command;

use bytes::Bytes;
use tidelog::store::File;
use tidelog::{Job, JobBuilder, Result, block_on};

const MIB: u64 = 1 << 20;
const CASE_VARIABLE: &str = "TIDELOG_TEST_CASE";

/// Runs `case` in a child that is this test alone, on sled and on the file store.
fn check_peak(
    budget: u64,
    largest_value: u64,
    case: impl Fn(JobBuilder) -> Result<()>,
) -> Result<()> {
    let Ok(store) = std::env::var(CASE_VARIABLE) else {
        let mut results = Vec::new();
        for store in ["sled", "file"] {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
            results.push(child.env(CASE_VARIABLE, store).status().unwrap().success());
        }
        assert_eq!(results, [true, true], "on sled and on file");
        return Ok(());
    };
    let directory = tempfile::tempdir().unwrap();
    let job = Job::builder(directory.path()).memory(budget);
    case(if store == "file" { job.store(File) } else { job })?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut fields = status.split_whitespace().skip_while(|field| *field != "VmHWM:");
    let peak = fields.nth(1).unwrap().parse::<u64>().unwrap() << 10;
    let bound = budget / 4 * 5 + 64 * MIB + 3 * largest_value;
    println!("peak RSS on {store}: {} of {} MiB", peak / MIB, bound / MIB);
    assert!(peak <= bound);
    Ok(())
}

/// Writes values that do not compress, takes a snapshot, restarts, and reads them back.
fn write_and_restore(builder: JobBuilder, value_count: u64, value_len: u64) -> Result<()> {
    let mut pattern = vec![0; value_len.min(4 * MIB) as usize];
    fastrand::Rng::with_seed(1).fill(&mut pattern);
    let create_value = |key: u64| {
        let mut value = Vec::with_capacity(value_len as usize);
        value.extend_from_slice(&key.to_le_bytes());
        while let missing @ 1.. = value_len as usize - value.len() {
            value.extend_from_slice(&pattern[..missing.min(pattern.len())]);
        }
        Bytes::from(value)
    };
    for is_restored in [false, true] {
        let job = block_on(builder.clone().open())?;
        let mut backend = block_on(job.backend::<u64>("operator"))?;
        let state = backend.value::<Bytes>("value")?;
        for key in 0..value_count {
            match is_restored {
                false => state.set(&mut backend.key(&key), &create_value(key))?,
                true => assert!(
                    state.get(&mut backend.key(&key))?.unwrap().starts_with(&key.to_le_bytes())
                ),
            }
        }
        backend.checkpoint(job.next_checkpoint_id()).wait()?;
        block_on(job.materialize())?;
        backend.checkpoint(job.next_checkpoint_id() + 1).wait()?;
        block_on(job.close())?;
    }
    Ok(())
}

fn scale(full_size: u64) -> u64 {
    if std::env::var_os("TIDELOG_FULL_SIZE").is_some() { full_size } else { full_size / 4 }
}

#[test]
fn many_values_of_100_kb() -> Result<()> {
    check_peak(scale(512 * MIB), 100_000, |job| write_and_restore(job, scale(14_000), 100_000))
}

#[test]
#[ignore = "its peak comes within 5% of the bound, so it needs an idle machine"]
fn values_of_a_ninth_of_the_budget() -> Result<()> {
    check_peak(scale(512 * MIB), scale(60_000_000), |job| {
        write_and_restore(job, 24, scale(60_000_000))
    })
}

#[test]
fn many_operators_with_many_empty_key_groups() -> Result<()> {
    check_peak(64 * MIB, 8, |builder| {
        for run in 0..2 {
            let job = block_on(builder.clone().key_groups(32_768).open())?;
            let mut backends = Vec::new();
            for operator in 0..200 {
                let mut backend = block_on(job.backend::<u64>(&operator.to_string()))?;
                let (count, timers) =
                    (backend.value::<u64>("count")?, backend.states().event_timers("timers")?);
                for key in 0..20 {
                    assert_eq!(
                        count.update(&mut backend.key(&key), |n| n.unwrap_or(0) + 1)?,
                        run + 1
                    );
                    timers.set(&mut backend.key(&key), run)?;
                }
                backends.push(backend);
            }
            for id in [2 * run + 1, 2 * run + 2] {
                Vec::from_iter(backends.iter_mut().map(|it| it.checkpoint(id))).remove(0).wait()?;
                block_on(job.materialize())?;
            }
        }
        Ok(())
    })
}
