//! An inspection, for people. Stored names are escaped, so that they cannot steer a terminal.

use std::io::{Result, Write};

use tidelog::offline::{CheckpointInfo, Inspection, OperatorInfo, StateInfo};
use tidelog::{ByteSize, CheckpointRecord};

use super::count;

pub fn write(out: &mut dyn Write, found: &Inspection) -> Result<()> {
    match &found.job {
        Some(job) => write!(out, "job, generation {}", job.generation)?,
        None => write!(out, "savepoint")?,
    }
    let (objects, size) = (count(found.stored_objects, "object"), ByteSize(found.stored_bytes));
    writeln!(out, ", {}, {size} in {objects}", count(found.key_groups.into(), "key group"))?;
    if let Some(source) = found.job.as_ref().and_then(|job| job.started_from.as_ref()) {
        writeln!(out, "started from {source:?}")?;
    }
    writeln!(out)?;
    found.checkpoints.iter().try_for_each(|checkpoint| write_checkpoint(out, checkpoint))?;
    match found.checkpoints.last() {
        Some(newest) => newest.operators.iter().try_for_each(|op| write_operator(out, op))?,
        None => writeln!(out, "no checkpoint yet")?,
    }
    let history = found.job.as_ref().map_or(&[][..], |job| &job.history);
    if !history.is_empty() {
        writeln!(out, "\nlast checkpoints of this generation:")?;
    }
    history.iter().try_for_each(|record| write_record(out, record))
}

fn write_record(out: &mut dyn Write, record: &CheckpointRecord) -> Result<()> {
    let CheckpointRecord { id, duration, synchronous, .. } = record;
    write!(out, "  {id}, {}: ", humantime::format_rfc3339_millis(record.time))?;
    let (added, full) = (ByteSize(record.incremental_bytes), ByteSize(record.full_bytes));
    match &record.failure {
        Some(cause) => writeln!(out, "failed after {duration:.1?}: {}", printable(cause)),
        None => writeln!(out, "{duration:.1?} ({synchronous:.0?} synchronous), {added} of {full}"),
    }
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

fn write_checkpoint(out: &mut dyn Write, checkpoint: &CheckpointInfo) -> Result<()> {
    writeln!(
        out,
        "{}, {}: snapshot {}, log to replay {} in {}",
        checkpoint.name,
        humantime::format_rfc3339_seconds(checkpoint.time),
        ByteSize(checkpoint.snapshot_bytes),
        ByteSize(checkpoint.log_bytes),
        count(checkpoint.log_objects, "object"),
    )
}

fn write_operator(out: &mut dyn Write, operator: &OperatorInfo) -> Result<()> {
    let OperatorInfo { name, subtasks, snapshot_bytes, unopened, states, .. } = operator;
    let (subtasks, size) = (count((*subtasks).into(), "subtask"), ByteSize(*snapshot_bytes));
    let unopened = if *unopened { ", not opened by that run" } else { "" };
    writeln!(out, "\noperator {name:?}: {subtasks}, snapshot {size}{unopened}")?;
    let names: Vec<_> = states.iter().map(|state| state.name.escape_debug().to_string()).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    for (name, state) in names.iter().zip(states) {
        writeln!(out, "  {name:width$}  {:22}  {}", state.kind.to_string(), details(state))?;
    }
    Ok(())
}

fn details(state: &StateInfo) -> String {
    let types = [
        ("key", &state.key),
        ("namespace", &state.namespace.clone().filter(|namespace| namespace != "()")),
        ("map key", &state.map_key),
        ("value", &state.value),
    ];
    let types = types.iter().filter_map(|(part, of)| Some((part, printable(of.as_ref()?))));
    let mut details: Vec<_> = types.map(|(part, of)| format!("{part} {of}")).collect();
    details.extend(state.ttl.then(|| "TTL".to_owned()));
    details.extend(state.entries.map(|count| format!("{count} entries")));
    details.extend(state.bytes.map(|bytes| ByteSize(bytes).to_string()));
    details.join(", ")
}
