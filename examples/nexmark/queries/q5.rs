//! Which auctions had the most bids in the last 10 seconds, every 2 seconds? Sliding windows.

use std::cmp::Ordering;

use nexmark::event::Event;
use tidelog::Result;
use tidelog::timely::{Flow, Stateful, Stream};

const LENGTH: u64 = 10_000;
const SLIDE: u64 = 2_000;

/// The end of a window, an auction, and its bids in that window.
type Count = (u64, usize, u64);
/// The most bids, and the auctions that have them.
type Leaders = (u64, Vec<usize>);

/// Gives the window's end, the auction and its bids.
pub fn hot_items<'s>(flow: &Flow<'s>, events: Stream<'s, Event>) -> Result<Stream<'s, String>> {
    count_bids(flow, events)?.keyed_unary(
        flow,
        "hottest",
        |(end, ..)| end,
        |states| Ok((states.reducing("leaders", higher)?, states.event_timers("ends")?)),
        |(leaders, ends), counts, cx| {
            for (end, auction, bids) in counts {
                let window = &mut cx.state.key(&end);
                leaders.add(window, (bids, vec![auction]))?;
                ends.set(window, end - 1)?;
            }
            // The counts of a window come ahead of the watermark that made them.
            while let Some(timer) = cx.fire(ends)? {
                let (end, window) = (timer.key, &mut cx.state.key(&timer.key));
                let (bids, auctions) = leaders.get(window)?.unwrap_or_default();
                cx.output
                    .extend(auctions.iter().map(|auction| format!("{end}\t{auction}\t{bids}")));
                leaders.clear(window)?;
            }
            Ok(())
        },
    )
}

fn count_bids<'s>(flow: &Flow<'s>, events: Stream<'s, Event>) -> Result<Stream<'s, Count>> {
    super::bids_by(events, |bid| bid.auction).keyed_unary(
        flow,
        "count",
        |(auction, _)| auction,
        |states| Ok((states.namespaced::<u64>().value("bids")?, states.event_timers("ends")?)),
        |(counts, ends), bids, cx| {
            for (auction, time) in bids {
                for end in (1..=LENGTH / SLIDE).map(|n| (time / SLIDE + n) * SLIDE) {
                    let window = &mut cx.state.key(&auction).within(&end);
                    if counts.update(window, |count| count.unwrap_or(0) + 1)? == 1 {
                        ends.set(&mut cx.state.key(&auction), end - 1)?;
                    }
                }
            }
            while let Some(timer) = cx.fire(ends)? {
                let (auction, end) = (timer.key, timer.time + 1);
                let count = counts.take(&mut cx.state.key(&auction).within(&end))?;
                cx.output.extend(count.map(|count| (end, auction, count)));
            }
            Ok(())
        },
    )
}

fn higher(a: Leaders, b: Leaders) -> Leaders {
    match a.0.cmp(&b.0) {
        Ordering::Greater => a,
        Ordering::Less => b,
        Ordering::Equal => (a.0, [a.1, b.1].concat()),
    }
}
