//! The dataflow: from the source, through keyed state, to the sink.

use std::sync::Arc;

use tidelog::connect::FileSink;
use tidelog::state::{KeyedState, States};
use tidelog::timely::{Flow, Stateful, ToSink};
use tidelog::{Location, Result};

use super::words::{Reading, Word, Words};

pub fn build(flow: &Flow, reading: &Arc<Reading>, sink: FileSink<(Word, u64)>) -> Result<()> {
    let open = |states: &mut States<str>| states.value::<u64>("count");
    flow.source("words", Words::new(reading.clone()))?
        .keyed_unary(flow, "count", Word::as_str, open, |counts, words, context| {
            counts.prefetch(&mut context.state, words.as_slice().iter().map(Word::as_str));
            for word in words {
                let key = &mut context.state.key(&word);
                let count = counts.update(key, |count| count.unwrap_or(0) + 1)?;
                context.output.push((word, count));
            }
            Ok(())
        })?
        .to_sink(flow, "output", sink)
}

pub fn sink(output: &Location) -> FileSink<(Word, u64)> {
    FileSink::new(output, |(word, count), file| {
        file.extend_from_slice(word.as_bytes());
        file.push(b'\t');
        file.extend_from_slice(itoa::Buffer::new().format(*count).as_bytes());
        file.push(b'\n');
    })
}
