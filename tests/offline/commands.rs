//! The commands, as a script sees them.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::dump;
use crate::fixtures::{copy_directory, fixture};
use crate::workload::Contents;

fn command(directory: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidelog"));
    command.current_dir(directory).args(line.split(' '));
    command
}

/// Standard output and standard error of a command that must end with `status`.
#[track_caller]
fn run(directory: &Path, line: &str, status: i32) -> (String, String) {
    let output = command(directory, line).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(output.status.code(), Some(status), "{line}: {error}");
    assert!(status != 1 || error.lines().count() == 1, "{line}: {error}");
    (out, error)
}

fn directory_with_job() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    copy_directory(&fixture("job"), &directory.path().join("job"));
    directory
}

#[test]
fn a_savepoint_is_written_copied_inspected_verified_and_dumped() {
    let directory = directory_with_job();
    let at = directory.path();
    assert!(run(at, "savepoint job saved", 0).0.contains("checkpoint 6 of generation 2"));
    assert!(run(at, "savepoint job saved", 1).1.contains("already holds a savepoint"));
    copy_directory(&at.join("saved"), &at.join("copy"));
    fs::remove_dir_all(at.join("saved")).unwrap();

    for location in ["job", "copy"] {
        assert!(run(at, &format!("verify {location}"), 0).0.starts_with("ok"));
        let text = run(at, &format!("inspect {location}"), 0).0;
        assert!(text.contains("operator \"orders\": 3 subtasks") && text.contains("TTL"), "{text}");
        let json = run(at, &format!("inspect {location} --json"), 0).0;
        let json: Value = serde_json::from_str(&json).unwrap();
        assert_eq!(json["checkpoints"].as_array().unwrap().last().unwrap()["name"]["id"], 6);
        let lines = run(at, &format!("dump {location}"), 0).0;
        let lines: Vec<_> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(dump::contents(&lines), Contents::after(6));
    }
    assert_eq!(
        run(at, "dump copy --state totals --key user0", 0).0,
        "{\"operator\":\"orders\",\"state\":\"totals\",\"kind\":\"value\",\"key\":\"user0\",\"value\":10}\n"
    );
}

#[test]
fn gc_deletes_a_stray_object_and_no_file_of_the_users() {
    let directory = directory_with_job();
    let (at, stray) = (directory.path(), "snapshots/00000001-0000000000000001/0/00000009.0");
    let (file, notes) = (at.join("job").join(stray), at.join("job/snapshots/notes.txt"));
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    [&file, &notes].into_iter().for_each(|file| fs::write(file, "text").unwrap());
    assert_eq!(run(at, "gc job --dry-run", 0).0, format!("{stray}\nwould delete 1 object, 4 B\n"));
    assert!(file.exists());
    assert_eq!(run(at, "gc job", 0).0, "deleted 1 object, 4 B\n");
    assert!(!file.exists() && notes.exists());
    run(at, "verify job", 0);
}

#[test]
fn damage_is_named_and_fails_the_command() {
    let directory = directory_with_job();
    fs::write(directory.path().join("job/starts/00000002"), "").unwrap();
    assert!(run(directory.path(), "verify job", 1).0.contains("job/starts/00000002"));
    for line in ["inspect job", "dump job", "gc job", "savepoint job saved"] {
        assert!(run(directory.path(), line, 1).1.contains("job/starts/00000002"));
    }
}

#[test]
fn a_wrong_location_is_refused_and_nothing_is_created() {
    let directory = tempfile::tempdir().unwrap();
    let at = directory.path();
    fs::create_dir(at.join("empty")).unwrap();
    fs::write(at.join("file"), "").unwrap();
    for (location, why) in [
        ("absent", "no such directory"),
        ("empty", "no job and no savepoint"),
        ("file", "not a directory"),
    ] {
        for line in ["inspect @", "verify @", "dump @", "gc @", "savepoint @ saved"] {
            assert!(run(at, &line.replace('@', location), 1).1.contains(why), "{line}");
        }
    }
    run(at, "savepoint empty", 2);
    assert_eq!(fs::read_dir(at).unwrap().count(), 2);
}

#[test]
fn a_closed_pipe_is_no_error() {
    for line in ["dump job", "inspect job", "verify job"] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = command(&fixture(""), line).stdout(closed).stderr(Stdio::piped()).output();
        let output = output.unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn a_savepoint_of_many_operators_needs_few_open_files() -> tidelog::Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let job = tidelog::block_on(crate::fleet::job(directory.path().join("job")).open())?;
    let mut backends = Vec::new();
    for index in 0..600u32 {
        let mut backend = tidelog::block_on(job.backend::<u32>(&index.to_string()))?;
        backend.value("value")?.set(&mut backend.key(&index), &index)?;
        backends.push(backend);
    }
    Vec::from_iter(backends.iter_mut().map(|backend| backend.checkpoint(1))).remove(0).wait()?;
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        "ulimit -n 256 && exec \"$0\" savepoint job saved",
        env!("CARGO_BIN_EXE_tidelog"),
    ]);
    assert!(shell.current_dir(&directory).output().unwrap().status.success());
    assert_eq!(run(directory.path(), "dump saved", 0).0.lines().count(), 600);
    Ok(())
}
