//! A job's files, the processes that run it, and a count that shares no code with them.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::{NamedTempFile, TempDir};
use tidelog::object_store::ObjectStoreExt;
use tidelog::{Access, Location};

/// Only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(180);

pub struct Site {
    directory: TempDir,
    pub text: String,
    pub checkpoints: String,
    pub output: String,
}

impl Site {
    /// With an input of that many words, some common and most rare.
    pub fn new(words: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(words as u64);
        let word = |_| {
            let rank = 20_000f64.powf(random.f64()) as u32;
            let stem =
                ["w", "größe", "潮", "a-word-too-long-to-be-held-inline-"][rank as usize % 4];
            format!("{stem}{rank}{}", [" ", " ", "\n", "\t", "\r\n", "  "][random.usize(..6)])
        };
        Self::with_text((0..words).map(word).collect())
    }

    pub fn with_text(text: String) -> Self {
        let directory = TempDir::with_prefix("site-").unwrap();
        fs::write(directory.path().join("input.txt"), &text).unwrap();
        let [checkpoints, output] =
            ["checkpoints", "output"].map(|name| format!("{}/{name}", directory.path().display()));
        Self { directory, text, checkpoints, output }
    }

    /// Moves checkpoints and output under a new prefix of `bucket`.
    pub fn in_bucket(self, bucket: &str) -> Self {
        let prefix = format!("{bucket}/{}", self.directory.path().file_name().unwrap().display());
        Self {
            checkpoints: format!("{prefix}/checkpoints"),
            output: format!("{prefix}/output"),
            ..self
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `tidelog` in this site's directory, with arguments that are separated by spaces.
    pub fn tidelog(&self, arguments: &str) -> Command {
        self.command(env!("CARGO_BIN_EXE_tidelog"), arguments)
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.directory).env("TMPDIR", self.directory.path());
        command.args(arguments.split_whitespace());
        command
    }

    /// `tidelog run` on this site's checkpoints and output.
    pub fn job(&self, arguments: &str) -> Command {
        let mut command = self.tidelog(&format!("run {arguments}"));
        command.args(["--checkpoints", &self.checkpoints, "--output", &self.output]);
        command
    }

    /// Starts the job on the input, with quick checkpoints.
    pub fn start(&self, flags: &str) -> Run {
        Run::start(
            &mut self
                .job(&format!("input.txt --interval 20ms --materialize-interval 100ms {flags}")),
        )
    }

    /// Runs the job to its end, and checks all of its output.
    #[track_caller]
    pub fn finish(&self, flags: &str) {
        self.start(flags).wait().succeeded();
        self.assert_exact();
    }

    pub fn part_names(&self) -> Vec<String> {
        let store = Location::from(&*self.output).connect(Access::Write).unwrap();
        let files = request(store.list_with_delimiter(None)).unwrap().objects;
        let names = files.iter().map(|file| file.location.to_string());
        names.filter(|name| name.starts_with("part-")).collect()
    }

    pub fn parts(&self) -> BTreeMap<String, Bytes> {
        let store = Location::from(&*self.output).connect(Access::Write).unwrap();
        let names = self.part_names();
        request(async {
            let mut parts = BTreeMap::new();
            for name in names {
                let part = store.get(&name.as_str().into()).await.unwrap();
                parts.insert(name, part.bytes().await.unwrap());
            }
            parts
        })
    }

    /// All committed lines, in the order of their files' names.
    pub fn committed(&self) -> String {
        String::from_utf8(self.parts().into_values().flatten().collect()).unwrap()
    }

    /// Waits until there are more committed files than now, or `run` has ended.
    pub fn await_output(&self, run: &mut Run) {
        let before = self.part_names().len();
        until(|| run.has_ended() || self.part_names().len() > before);
    }

    #[track_caller]
    pub fn assert_exact(&self) {
        assert_same_lines(&self.committed(), &running_count(&self.text));
    }
}

pub fn running_count(text: &str) -> String {
    let mut counts = HashMap::<&str, u64>::new();
    let words = text.split([' ', '\t', '\n', '\r', '\x0c']).filter(|word| !word.is_empty());
    let line =
        |word| format!("{word}\t{}\n", counts.entry(word).and_modify(|n| *n += 1).or_insert(1));
    words.map(line).collect()
}

#[track_caller]
pub fn assert_same_lines(found: &str, expected: &str) {
    let [mut found, mut expected] =
        [found, expected].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
    found.sort_unstable();
    expected.sort_unstable();
    let first_difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
    assert_eq!((found.len(), first_difference), (expected.len(), None));
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "it hangs");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn request<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// A process, which is killed when this is dropped.
pub struct Run {
    child: Child,
    streams: [NamedTempFile; 2],
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn start(command: &mut Command) -> Self {
        let streams = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr]: [File; 2] = streams.each_ref().map(|file| file.reopen().unwrap());
        let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn().unwrap();
        Self { child, streams }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        until(|| self.has_ended());
        let [stdout, stderr] =
            self.streams.each_ref().map(|file| fs::read_to_string(file).unwrap());
        Ended { status: self.child.wait().unwrap().code(), stdout, stderr }
    }

    /// SIGKILL, for a process that must not have failed by itself.
    #[track_caller]
    pub fn crash(mut self) {
        self.child.kill().unwrap();
        let ended = self.wait();
        assert!(matches!(ended.status, None | Some(0)), "{ended:?}");
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn run(mut command: Command) -> Ended {
    Run::start(&mut command).wait()
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    /// How many words its summary says that it read.
    pub fn words(&self) -> usize {
        self.stdout.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// The last line must name the cause with all of `phrases`.
    #[track_caller]
    pub fn failed(self, status: i32, phrases: &[&str]) {
        let cause = self.stderr.lines().last().unwrap_or_default();
        assert_eq!(self.status, Some(status), "{self:?}");
        assert!(phrases.iter().all(|phrase| cause.contains(phrase)), "{phrases:?} in {self:?}");
        assert!(!self.stderr.contains("panicked") && self.stdout.is_empty(), "{self:?}");
    }
}
