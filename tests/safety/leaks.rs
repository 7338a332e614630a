//! State that other users could read, secrets in messages, and expired data that stays stored.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tidelog::connect::Sequence;
use tidelog::state::{Spec, Ttl};
use tidelog::timely::{Runner, Stateful};
use tidelog::{ManualClock, Result};

use crate::cli::{self, Run, until};
use crate::dataflow::{Counter, Endless, INTERVAL, Site, stop_after, wait_until};
use crate::support::HOUR;

/// Lists the entries of `directory` whose names start with `tidelog`, with their permission bits.
fn list_own_entries(directory: &Path) -> Vec<(PathBuf, u32)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let own = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("tidelog"));
    own.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.permissions().mode())))
        .collect()
}

#[test]
fn local_files_are_private_to_their_owner() {
    let site = cli::Site::new(100_000);
    fs::create_dir_all(site.path("local/tidelog-cache")).unwrap();
    for (flags, directory, expected_count) in [("", "", 2), ("--local local", "local", 3)] {
        let _run = Run::start(&mut site.tidelog(&format!("run input.txt --rate 1000 {flags}")));
        let list = || list_own_entries(&site.path(directory));
        until(|| list().len() >= expected_count);
        assert!(list().iter().all(|(_, mode)| mode & 0o077 == 0), "{:?}", list());
    }
}

#[test]
fn a_mistyped_url_is_a_usage_error_without_its_secret() {
    let site = cli::Site::new(10);
    for url in [
        "s3:/key:SECRET@host",
        " s3://key:SECRET@host/job",
        " s3://bucket/job",
        "s3:key:SECRET@host",
    ] {
        for arguments in
            ["run input.txt --output", "run input.txt --from", "inspect", "savepoint job"]
        {
            let mut command = site.tidelog(arguments);
            command.arg(url);
            let ended = cli::run(command);
            assert!(ended.status == Some(2) && !ended.stderr.contains("SECRET"), "{ended:?}");
        }
    }
    assert_eq!(fs::read_dir(site.path("")).unwrap().count(), 1);
}

fn measure_directory(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .map(|entry| {
            entry.metadata().map_or(0, |it| {
                if it.is_dir() { measure_directory(&entry.path()) } else { it.len() }
            })
        })
        .sum()
}

#[test]
fn the_expired_entries_of_an_idle_job_leave_the_storage() -> Result<()> {
    let (site, clock, written) = (Site::new(), ManualClock::default(), Counter::default());
    let script = || {
        wait_until(|| {
            written.get() == 1000
                && measure_directory(&site.checkpoints().join("snapshots")) > 900_000
        });
        clock.advance(2 * HOUR);
        wait_until(|| measure_directory(&site.checkpoints()) < 100_000);
    };
    let job = site.job().clock(clock.clone()).materialize_interval(Duration::from_secs(1));
    stop_after(script, |stop| {
        Runner::new(job).interval(INTERVAL).stop_on(stop).run(|flow| {
            let written = written.clone();
            let output =
                flow.source("keys", Endless(Sequence::new(1000, |n| n)))?.keyed_unary::<_, (), _>(
                    flow,
                    "cache",
                    |key| key,
                    |states| states.value(Spec::new("values").ttl(Ttl::after_write(HOUR))),
                    move |values, keys, cx| {
                        for key in keys {
                            let mut value = vec![0; 1000];
                            fastrand::Rng::with_seed(key).fill(&mut value);
                            values.set(&mut cx.state.key(&key), &value)?;
                            written.add(1);
                        }
                        Ok(())
                    },
                );
            output.map(drop)
        })
    })?;
    Ok(())
}
