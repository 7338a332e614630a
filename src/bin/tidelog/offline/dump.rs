use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tidelog::offline::{self, Entry, Filter};
use tidelog::{Location, block_on};

use crate::args::LocationParser;

#[derive(clap::Args)]
pub struct Args {
    /// A directory or a URL (s3://, gs://, az://, file://)
    #[arg(value_parser = LocationParser)]
    location: Location,
    /// Only this operator
    #[arg(long, value_name = "NAME")]
    operator: Option<String>,
    /// Only states of this name
    #[arg(long, value_name = "NAME")]
    state: Option<String>,
    /// Only this key: plain text such as alice or 42, a UUID, or the JSON that a dump shows
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
}

pub fn main(Args { location, operator, state, key }: Args) -> Result<()> {
    // After its first failure, the writer is replaced by that.
    let output = Arc::new(Mutex::new(Ok(BufWriter::new(io::stdout()))));
    let shared = output.clone();
    let visit = move |entry| {
        let mut output = shared.lock();
        if let Ok(out) = &mut *output
            && let Err(cause) = write_line(out, &entry)
        {
            *output = Err(cause);
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    };
    let dumped = block_on(offline::dump(location, Filter { operator, state, key }, visit));
    let output = std::mem::replace(&mut *output.lock(), Err(io::ErrorKind::Other.into()));
    super::unless_closed(output.and_then(|mut out| out.flush()))?;
    Ok(dumped.map(drop)?)
}

fn write_line(out: &mut impl Write, entry: &Entry) -> io::Result<()> {
    serde_json::to_writer(&mut *out, entry)?;
    out.write_all(b"\n")
}
