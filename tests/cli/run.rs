//! What the job counts, its defaults, and where it starts from.

use std::fs;

use nix::sys::signal::Signal;

use crate::site::{Run, Site, assert_same_lines, run, running_count};

#[test]
fn words_are_split_on_ascii_white_space_and_at_the_ends_of_files() {
    let site = Site::with_text("\u{feff}to be\r\n\tor\x0cno\u{a0}t  to".into());
    fs::write(site.path("empty.txt"), "").unwrap();
    fs::write(site.path("more.txt"), "\u{feff}be \u{feff} \u{feff}or\n").unwrap();
    run(site.job("input.txt empty.txt more.txt")).succeeded();
    assert_eq!(site.committed(), "to\t1\nbe\t1\nor\t1\nno\u{a0}t\t1\nto\t2\nbe\t2\nor\t2\n");
}

#[test]
fn an_empty_input_has_no_output() {
    let site = Site::with_text(String::new());
    site.finish("");
    assert!(site.parts().is_empty());
}

#[test]
fn running_again_adds_nothing() {
    let site = Site::new(30_000);
    let summary = site.start("").wait().succeeded().stdout;
    for figure in ["30000 in", "p50", "p99", "materializations", "truncated", "complete"] {
        assert!(summary.contains(figure), "{summary}");
    }
    assert_eq!(site.committed(), running_count(&site.text));
    let parts = site.parts();
    // The same text under another name is the same input.
    fs::rename(site.path("input.txt"), site.path("moved.txt")).unwrap();
    for _ in 0..2 {
        run(site.job("moved.txt")).succeeded();
        assert_eq!(site.parts(), parts);
    }
}

#[test]
fn either_location_alone_makes_a_job_that_resumes() {
    let mut site = Site::new(1000);
    for (flag, output) in [("--output a", "a"), ("--checkpoints b", "b/output")] {
        site.output = site.path(output).display().to_string();
        for _ in 0..2 {
            run(site.tidelog(&format!("run input.txt {flag}"))).succeeded();
            site.assert_exact();
        }
    }
}

#[test]
fn with_no_location_the_summary_says_where_the_output_is() {
    let mut site = Site::new(1000);
    let summary = run(site.tidelog("run input.txt")).succeeded().stdout;
    let output = summary.lines().find_map(|line| line.strip_prefix("output")).unwrap();
    site.output = output.trim().trim_end_matches(", complete").into();
    site.assert_exact();
}

#[test]
fn generated_words_are_counted_once_and_leave_nothing_behind_unless_asked() {
    let (site, bare) = (Site::new(0), Site::new(0));
    let unasked = Run::start(&mut bare.tidelog("run --rate 1000"));
    let mut job = Run::start(&mut site.job("--rate 1000 --interval 20ms"));
    site.await_output(&mut job);
    job.crash();
    run(site.job("--rate 1000")).succeeded();
    let committed = site.committed();
    let words: Vec<_> = committed.split_whitespace().step_by(2).collect();
    assert!(!words.is_empty());
    assert_eq!(committed, running_count(&words.join(" ")));
    run(site.job("")).succeeded();
    assert_eq!(site.committed(), committed);

    unasked.wait().succeeded();
    assert_eq!(fs::read_dir(bare.path("")).unwrap().count(), 1);
}

/// Stops the job part of the way, and points the site at a new one.
fn move_on(site: &mut Site) {
    let mut job = site.start("--rate 500");
    site.await_output(&mut job);
    job.signal(Signal::SIGTERM);
    job.wait().succeeded();
    site.checkpoints = site.path("second").display().to_string();
}

#[test]
fn a_job_goes_on_from_another_into_a_new_output() {
    let mut site = Site::new(100_000);
    move_on(&mut site);
    let first = site.committed();
    site.output = site.path("rest").display().to_string();
    for _ in 0..2 {
        site.start("--from checkpoints").wait().succeeded();
        assert_same_lines(&(first.clone() + &site.committed()), &running_count(&site.text));
    }
    // The source is untouched, so it can finish too.
    [site.checkpoints, site.output] =
        ["checkpoints", "output"].map(|name| site.path(name).display().to_string());
    site.finish("");
}

#[test]
fn a_job_claims_another_and_its_output() {
    let mut site = Site::new(100_000);
    move_on(&mut site);
    for _ in 0..2 {
        site.finish("--from checkpoints --claim");
    }
    run(site.tidelog("run input.txt --checkpoints checkpoints")).failed(1, &["claim"]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_allocator_leaves_huge_pages_on() {
    let huge_pages = |process: &str| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        status.lines().find(|line| line.starts_with("THP_enabled")).map(str::to_owned)
    };
    let site = Site::new(100_000);
    let mut run = site.start("--rate 100");
    site.await_output(&mut run);
    assert_eq!(huge_pages(&run.id().to_string()), huge_pages("self"));
}
