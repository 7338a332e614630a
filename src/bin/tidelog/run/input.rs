//! What is counted: files or generated words, as numbered blocks of text.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tidelog::offline::{Entry, Filter, dump};
use tidelog::state::{OperatorList, States};
use tidelog::{Error, ErrorKind, Job, JobBuilder, Location, Subtask, block_on};
use xxhash_rust::xxh3::xxh3_64;

use super::files::{Content, Files, Layout};

const OPERATOR: &str = "input";
const CONTENTS_STATE: &str = "files";
const LAYOUTS_STATE: &str = "layouts";
const GENERATED_FOR: Duration = Duration::from_secs(5);
const VOCABULARY: u32 = 100_000;
const WORDS_IN_A_BLOCK: usize = 4096;
const SYLLABLES: [&str; 10] = ["ka", "lo", "mi", "ne", "pu", "ra", "si", "to", "ve", "zu"];

pub enum Input {
    Files(Files),
    Generated,
}

/// What a job or a savepoint has stored about its input.
#[derive(Default)]
pub struct StoredInput {
    contents: Option<Vec<Content>>,
    layouts: Vec<Layout>,
}

impl StoredInput {
    /// Reads the first of `locations` that has a checkpoint, without disturbing its job. Whatever
    /// is wrong there, opening the job will report.
    pub fn read<'a>(locations: impl IntoIterator<Item = &'a Location>) -> Result<Self> {
        let mut stored = Self::default();
        for Entry { state, value, .. } in
            locations.into_iter().find_map(dump_input).into_iter().flatten()
        {
            match (&*state, value) {
                (CONTENTS_STATE, Some(value)) => stored.contents = serde_json::from_value(value)?,
                (LAYOUTS_STATE, Some(value)) => stored.layouts = serde_json::from_value(value)?,
                _ => {}
            }
        }
        Ok(stored)
    }
}

fn dump_input(location: &Location) -> Option<Vec<Entry>> {
    let (mut filter, (sender, entries)) = (Filter::default(), std::sync::mpsc::channel());
    filter.operator = Some(OPERATOR.to_owned());
    let send =
        move |entry| sender.send(entry).map_or(ControlFlow::Break(()), ControlFlow::Continue);
    block_on(dump(location, filter, send)).ok().map(|_| entries.try_iter().collect())
}

impl Input {
    /// Refuses bad files, and other files than the `stored` ones.
    pub fn check(paths: &[PathBuf], stored: &StoredInput) -> Result<Self> {
        let input = match paths {
            [] => Self::Generated,
            _ => Self::Files(Files::check(paths, &stored.layouts)?),
        };
        stored.contents.iter().try_for_each(|before| check_same(before, input.contents()))?;
        Ok(input)
    }

    /// How many blocks there are, unless they never end.
    pub fn blocks(&self) -> Option<u64> {
        match self {
            Self::Files(files) => Some(files.block_count),
            Self::Generated => None,
        }
    }

    /// How long an endless input is read for.
    pub fn time_limit(&self) -> Option<Duration> {
        self.blocks().is_none().then_some(GENERATED_FOR)
    }

    pub fn read(&self, block: u64) -> Result<String> {
        match self {
            Self::Files(files) => files.read(block),
            Self::Generated => Ok(generate(block)),
        }
    }

    /// The same for the same text, whatever the files are called.
    pub fn signature(&self) -> String {
        let hashes: Vec<_> =
            self.contents().iter().flat_map(|file| file.hash.to_le_bytes()).collect();
        format!(
            "a count of {} file(s) with the hash {:016x}",
            self.contents().len(),
            xxh3_64(&hashes)
        )
    }

    fn contents(&self) -> &[Content] {
        match self {
            Self::Files(files) => &files.contents,
            Self::Generated => &[],
        }
    }

    /// Keeps the files' hashes and layouts in the job's checkpoints, and refuses to resume on other
    /// files.
    pub fn pin(&self, job: &Job) -> tidelog::Result<()> {
        let process = Subtask { index: job.writer(), count: job.ticket().writers() };
        let mut backend = block_on(job.subtask_backend::<()>(OPERATOR, process))?;
        let (pinned, layouts) = open_states(&mut backend.states())?;
        let now = self.contents().to_vec();
        pinned.get(&backend)?.iter().try_for_each(|before| check_same(before, &now))?;
        pinned.replace(&mut backend, (process.index == 0).then_some(now))?;
        if let Self::Files(files) = self {
            layouts.replace(&mut backend, (process.index == 0).then(|| files.layouts.clone()))?;
        }
        backend.finish()
    }
}

/// Declares the state that [`Input::pin`] opens.
pub fn declare(job: JobBuilder) -> JobBuilder {
    job.declare(OPERATOR, open_states)
}

type InputStates = (OperatorList<Vec<Content>>, OperatorList<Vec<Layout>>);

fn open_states(states: &mut States<()>) -> tidelog::Result<InputStates> {
    Ok((states.union_list(CONTENTS_STATE)?, states.union_list(LAYOUTS_STATE)?))
}

fn check_same(before: &[Content], now: &[Content]) -> tidelog::Result<()> {
    let differs =
        |index: &usize| before.get(*index).map(|f| f.hash) != now.get(*index).map(|f| f.hash);
    let Some(index) = (0..before.len().max(now.len())).find(differs) else { return Ok(()) };
    let difference = match (before.get(index), now.get(index)) {
        (Some(old), Some(new)) if old.name == new.name => format!("{} has changed", new.name),
        (Some(old), Some(new)) => format!("{} is not what {} was", new.name, old.name),
        (Some(old), None) => format!("{} is left out", old.name),
        (None, _) => format!("{} is new", now[index].name),
    };
    let message = format!(
        "the input is not the one that this job was reading, as {difference}: \
         give it the same files, or start a new job with another --checkpoints and --output"
    );
    Err(Error::new(ErrorKind::Invalid, message))
}

/// The same words for the same block, a few of them common and most of them rare.
fn generate(block: u64) -> String {
    let (mut random, mut text) = (fastrand::Rng::with_seed(block), String::new());
    for _ in 0..WORDS_IN_A_BLOCK {
        let mut rank = f64::from(VOCABULARY).powf(random.f64()) as usize;
        while rank > 0 {
            text.push_str(SYLLABLES[rank % SYLLABLES.len()]);
            rank /= SYLLABLES.len();
        }
        text.push(' ');
    }
    text
}
