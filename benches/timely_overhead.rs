//! What the timely adapter costs: a running count of words in a plain loop, and as a dataflow.
//!
//!     cargo bench --bench timely_overhead
//!
//! Both have the same source, state, sink and checkpoint interval, and use a temporary directory.

use std::error::Error;
use std::path::Path;
use std::task::Waker;
use std::time::{Duration, Instant};

use compact_str::{CompactString as Word, format_compact};
use tidelog::connect::{FileSink, Polled, Sequence, SinkDriver, Source, SourceDriver};
use tidelog::state::{KeyedState, ValueState};
use tidelog::timely::{Runner, Stateful, ToSink};
use tidelog::{Backend, Job, Result, Subtask, block_on};

const WORDS: u64 = 10_000_000;
const VOCABULARY: u64 = 50_000;
const INTERVAL: Duration = Duration::from_millis(200);
const ROUNDS: usize = 5;

type Run = fn(&Path) -> Result<()>;

fn main() -> Result<(), Box<dyn Error>> {
    let runs: [(_, Run); _] = [("plain loop", plain), ("timely, one worker", dataflow)];
    let mut rates = runs.map(|_| Vec::new());
    // In turns, so that a change in the machine's load falls on both.
    for _ in 0..ROUNDS {
        for ((_, run), rates) in runs.iter().zip(&mut rates) {
            let (directory, started) = (tempfile::tempdir()?, Instant::now());
            run(directory.path())?;
            rates.push(WORDS as f64 / started.elapsed().as_secs_f64() / 1e6);
        }
    }
    println!("| Million words/s | Slowest | Median | Fastest |\n|---|---|---|---|");
    for ((name, _), mut rates) in runs.into_iter().zip(rates) {
        rates.sort_by(f64::total_cmp);
        let [slowest, median, fastest] = [0, ROUNDS / 2, ROUNDS - 1].map(|index| rates[index]);
        println!("| {name} | {slowest:.2} | {median:.2} | {fastest:.2} |");
    }
    Ok(())
}

fn words() -> impl Source<Record = Word> {
    let words: Vec<_> = (0..VOCABULARY).map(|n| format_compact!("word{n}")).collect();
    Sequence::new(WORDS, move |n| words[(n * 7919 % VOCABULARY) as usize].clone())
}

fn sink(directory: &Path) -> FileSink<(Word, u64)> {
    FileSink::new(directory.join("output"), |(word, count), file| {
        file.extend_from_slice(word.as_bytes());
        file.extend_from_slice(&count.to_le_bytes());
    })
}

fn count(counts: &ValueState<u64>, state: &mut Backend<str>, word: Word) -> Result<(Word, u64)> {
    let count = counts.update(&mut state.key(&word), |count| count.unwrap_or(0) + 1)?;
    Ok((word, count))
}

fn dataflow(directory: &Path) -> Result<()> {
    let runner = Runner::new(Job::builder(directory.join("checkpoints"))).interval(INTERVAL);
    let outcome = runner.run(|flow| {
        let counted = flow.source("words", words())?.keyed_unary(
            flow,
            "count",
            Word::as_str,
            |states| states.value("count"),
            |counts, words, cx| {
                counts.prefetch(&mut cx.state, words.as_slice().iter().map(Word::as_str));
                for word in words {
                    cx.output.push(count(counts, &mut cx.state, word)?);
                }
                Ok(())
            },
        )?;
        counted.to_sink(flow, "output", sink(directory))
    });
    outcome.map(drop)
}

fn plain(directory: &Path) -> Result<()> {
    let (job, waker) =
        (block_on(Job::builder(directory.join("checkpoints")).open())?, Waker::noop());
    let mut source =
        block_on(SourceDriver::open(&job, "words", Subtask::ONLY, words(), waker.clone()))?;
    let mut sink =
        block_on(SinkDriver::open(&job, "output", Subtask::ONLY, sink(directory), waker.clone()))?;
    let mut state = block_on(job.backend::<str>("count"))?;
    let counts = state.value("count")?;
    let (mut id, mut due, mut batch) = (0, Instant::now() + INTERVAL, Vec::new());
    let mut finished = false;
    while !finished {
        while batch.len() < 64 && !finished {
            finished = source.poll(&mut batch)? == Polled::Finished;
        }
        counts.prefetch(&mut state, batch.iter().map(Word::as_str));
        batch.drain(..).try_for_each(|word| sink.write(count(&counts, &mut state, word)?))?;
        if finished || Instant::now() >= due {
            (id, due) = (id + 1, Instant::now() + INTERVAL);
            source.barrier(id)?;
            drop(state.checkpoint(id));
            sink.barrier(id)?;
        }
        sink.poll()?;
        while !sink.is_ready()? || finished && !sink.is_settled() {
            std::thread::sleep(Duration::from_millis(1));
            sink.poll()?;
        }
    }
    block_on(job.close())
}
