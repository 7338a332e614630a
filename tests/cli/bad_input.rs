//! Each mistake gets one line that names it, and costs nothing.

use std::fs;
use std::io::{Seek, SeekFrom, Write};

use nix::sys::signal::Signal;
use tidelog::MAX_KEY_BYTES;

use crate::site::{Site, run};

const LONGEST_WORD: usize = MAX_KEY_BYTES - 3;

#[test]
fn mistakes_do_not_fence_the_running_job() {
    let site = Site::new(100_000);
    let mut job = site.start("--rate 100 --local local");
    site.await_output(&mut job);

    fs::write(site.path("latin1.txt"), [site.text.as_bytes(), b"caf\xe9 "].concat()).unwrap();
    fs::write(site.path("other.txt"), "other words").unwrap();
    fs::write(site.path("utf16.txt"), b"\xff\xfea\0 \0").unwrap();
    fs::write(site.path("long.txt"), format!("a {} b", "x".repeat(LONGEST_WORD + 1))).unwrap();
    run(site.command("mkfifo", "pipe")).succeeded();
    let at = format!("not UTF-8 at byte {}", site.text.len() + 3);
    for (arguments, phrases) in [
        ("input.txt missing.txt", ["missing.txt", "No such file"]),
        ("latin1.txt", ["latin1.txt", &at]),
        ("utf16.txt", ["utf16.txt", "not UTF-8 at byte 0"]),
        ("long.txt", ["long.txt", "word at byte 2 is longer"]),
        ("other.txt", ["other.txt", "not the one that this job was reading"]),
        ("local", ["local", "is a directory"]),
        ("pipe", ["pipe", "save it to a file"]),
        ("input.txt --local local", ["local", "in use"]),
        ("input.txt --local input.txt", ["local directory", "input.txt"]),
        ("input.txt --memory 1KiB", ["memory", "64.0 KiB"]),
    ] {
        run(site.job(arguments)).failed(1, &phrases);
    }
    for (output, status) in [("input.txt", 1), ("input.txt/below", 1), ("ftp://host/directory", 2)]
    {
        let arguments = format!("run input.txt --checkpoints checkpoints --output {output}");
        run(site.tidelog(&arguments)).failed(status, &[output]);
    }
    let claim = "run other.txt --output second --from checkpoints --claim";
    run(site.tidelog(claim)).failed(1, &["other.txt is not what input.txt was"]);

    assert_eq!(fs::read_dir(site.path("checkpoints/generations")).unwrap().count(), 1);
    job.signal(Signal::SIGTERM);
    job.wait().succeeded();
    site.finish("");
}

#[test]
fn nonsense_options_are_wrong_usage() {
    let site = Site::new(10);
    for flags in [
        "--interval 0s",
        "--interval soon",
        "--materialize-interval 5",
        "--rate=-1",
        "--memory lots",
        "--store rocksdb",
        "--workers 0",
        "--workers 129",
        "--process 0",
        "--hosts 127.0.0.1:1,127.0.0.1:2",
        "--process 2 --hosts 127.0.0.1:1,127.0.0.1:2",
        "--workers 65 --process 0 --hosts 127.0.0.1:1,127.0.0.1:2",
        "--claim",
        "--colour",
    ] {
        let ended = run(site.job(&format!("input.txt {flags}")));
        assert!(ended.stderr.contains(flags.split([' ', '=']).next().unwrap()), "{ended:?}");
        ended.failed(2, &[]);
    }
    assert!(!site.path("checkpoints").exists() && !site.path("output").exists());
}

#[test]
fn locations_that_cannot_be_used_are_named() {
    let site = Site::new(10);
    let blocked = "run input.txt --output output --checkpoints input.txt/below";
    run(site.tidelog(blocked)).failed(1, &["input.txt/below"]);
    run(site.job("input.txt --from nowhere")).failed(1, &["nowhere"]);
    site.finish("");
}

#[test]
fn the_longest_word_and_one_huge_line_are_counted() {
    let longest = "x".repeat(LONGEST_WORD);
    let line = format!("{}{} ", "tide ".repeat(10), "log".repeat(300)).repeat(5000);
    Site::with_text(format!("{longest} {line}{longest}")).finish("");
}

#[test]
fn another_input_is_refused_until_the_first_is_back() {
    let site = Site::new(100_000);
    let mut job = site.start("--rate 500");
    site.await_output(&mut job);
    job.crash();
    let parts = site.parts();

    fs::write(site.path("other.txt"), "other").unwrap();
    run(site.job("other.txt")).failed(1, &["other.txt is not what input.txt was"]);
    run(site.job("input.txt other.txt")).failed(1, &["other.txt is new"]);
    run(site.job("")).failed(1, &["input.txt is left out"]);
    for changed in [site.text.replacen('w', "v", 1), site.text.clone() + "more", String::new()] {
        fs::write(site.path("input.txt"), changed).unwrap();
        run(site.job("input.txt")).failed(1, &["input.txt has changed"]);
    }
    assert_eq!(site.parts(), parts);
    fs::write(site.path("input.txt"), &site.text).unwrap();
    site.finish("");
}

#[test]
fn a_changed_input_is_refused_even_with_its_old_length_and_modification_time() {
    let site = Site::new(2000);
    site.finish("");
    let path = site.path("input.txt");
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, site.text.replacen('w', "v", 1)).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    run(site.job("input.txt")).failed(1, &["input.txt has changed"]);
}

#[test]
fn an_input_that_changes_while_it_is_read_is_refused() {
    let site = Site::new(60_000);
    let mut job = site.start("--rate 10000");
    site.await_output(&mut job);
    job.signal(Signal::SIGSTOP);
    let mut input = fs::File::options().write(true).open(site.path("input.txt")).unwrap();
    input.seek(SeekFrom::End(-1)).and_then(|_| input.write_all(b"!")).unwrap();
    job.signal(Signal::SIGCONT);
    job.wait().failed(1, &["input.txt", "changed while"]);
    fs::write(site.path("input.txt"), &site.text).unwrap();
    site.finish("");
}

/// A limit on the size of files stands in for a full disk.
#[test]
fn a_full_location_stops_the_job_and_loses_nothing() {
    let site = Site::new(50_000);
    let mut limited = site.command("sh", "-c");
    limited.arg(r#"trap "" XFSZ; ulimit -f 16; exec "$0" "$@""#);
    let job = site.job("input.txt --store memory --interval 1h");
    limited.arg(job.get_program()).args(job.get_args());
    run(limited).failed(1, &[&site.path("").display().to_string(), "too large"]);
    site.finish("");
}

#[test]
fn a_damaged_object_is_named() {
    let site = Site::new(20_000);
    for _ in 0..2 {
        site.finish("");
    }
    let mut pack = site.path("checkpoints/snapshots");
    while pack.is_dir() {
        let children = fs::read_dir(&pack).unwrap().map(|child| child.unwrap().path());
        // Of the newest generation, and the largest.
        pack = children
            .max_by_key(|child| {
                (child.is_file().then(|| child.metadata().unwrap().len()), child.clone())
            })
            .unwrap();
    }
    let intact = fs::read(&pack).unwrap();
    let flipped: Vec<_> = intact.iter().map(|byte| byte ^ 1).collect();
    for damaged in [&flipped, &intact[..intact.len() / 2]] {
        fs::write(&pack, damaged).unwrap();
        run(site.job("input.txt")).failed(1, &[&pack.display().to_string()]);
    }
    fs::write(&pack, intact).unwrap();
    site.finish("");
}

#[test]
fn an_output_that_is_not_the_jobs_is_refused() {
    let site = Site::new(100);
    run(site.job("input.txt --interval 1h")).succeeded();
    let elsewhere = "run input.txt --checkpoints checkpoints --output elsewhere";
    run(site.tidelog(elsewhere)).failed(1, &["elsewhere", "give the job the output that it had"]);
    site.finish("");
}
