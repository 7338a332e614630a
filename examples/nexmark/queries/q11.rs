//! How many bids did a bidder make in each session? A session ends after 10 seconds without one.

use nexmark::event::Event;
use serde::{Deserialize, Serialize};
use tidelog::Result;
use tidelog::timely::{Flow, Stateful, Stream};

const GAP: u64 = 10_000;

#[derive(Serialize, Deserialize)]
struct Session {
    start: u64,
    bids: u64,
}

/// Gives the bidder, the bids, and the session's start and end.
pub fn sessions<'s>(flow: &Flow<'s>, events: Stream<'s, Event>) -> Result<Stream<'s, String>> {
    super::bids_by(events, |bid| bid.bidder).keyed_unary(
        flow,
        "sessions",
        |(bidder, _)| bidder,
        |states| Ok((states.map::<u64, Session>("by end")?, states.event_timers("ends")?)),
        |(open, ends), bids, cx| {
            for (bidder, time) in bids {
                // Bids arrive out of order, so one may bridge two sessions.
                let key = &mut cx.state.key(&bidder);
                let (mut merged, mut merged_end) = (Session { start: time, bids: 1 }, time + GAP);
                for (end, session) in open.iter(key).collect::<Result<Vec<_>>>()? {
                    if session.start < time + GAP && time < end {
                        merged.start = merged.start.min(session.start);
                        merged.bids += session.bids;
                        merged_end = merged_end.max(end);
                        open.remove(key, &end)?;
                        ends.delete(key, end - 1)?;
                    }
                }
                open.put(key, &merged_end, &merged)?;
                ends.set(key, merged_end - 1)?;
            }
            while let Some(timer) = cx.fire(ends)? {
                let (bidder, end) = (timer.key, timer.time + 1);
                let key = &mut cx.state.key(&bidder);
                if let Some(Session { start, bids }) = open.get(key, &end)? {
                    cx.output.push(format!("{bidder}\t{bids}\t{start}\t{end}"));
                }
                open.remove(key, &end)?;
            }
            Ok(())
        },
    )
}
