//! The events, and the queries over them. Each result is a line of tab-separated fields.

mod q11;
mod q3;
mod q5;

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::{Bid, Event};
use tidelog::Result;
use tidelog::connect::{Sequence, Source};
use tidelog::timely::timely::dataflow::operators::vec::Map;
use tidelog::timely::{Flow, Stream};

pub type Query = for<'s> fn(&Flow<'s>, Stream<'s, Event>) -> Result<Stream<'s, String>>;

pub fn by_name(name: &str) -> Result<Query, &'static str> {
    match name {
        "q3" => Ok(q3::local_sellers),
        "q5" => Ok(q5::hot_items),
        "q11" => Ok(q11::sessions),
        _ => Err("the queries are q3, q5 and q11"),
    }
}

/// A generator of `rate` events for each second of event time.
pub fn generator(rate: usize) -> EventGenerator {
    // The default start is the time of day, and a replay must give the same events.
    let (base_time, first_rate, next_rate) = (1_700_000_000_000, rate, rate);
    EventGenerator::new(NexmarkConfig { base_time, first_rate, next_rate, ..Default::default() })
}

/// The [`generator`]'s first `count` events, which are in the order of their times.
pub fn events(count: u64, rate: usize) -> impl Source<Record = Event> {
    let (mut events, mut times) = (Some(generator(rate)), Some(generator(rate)));
    Sequence::new(count, move |n| seek(&mut events, n).next().expect("the generator never ends"))
        .event_time(move |n| seek(&mut times, n).timestamp())
}

/// The generator can only be moved by value.
fn seek(slot: &mut Option<EventGenerator>, offset: u64) -> &mut EventGenerator {
    let generator = slot.take().expect("it is always put back");
    slot.insert(generator.with_offset(offset))
}

/// Each bid as a key and its time.
fn bids_by<'s>(events: Stream<'s, Event>, key: fn(&Bid) -> usize) -> Stream<'s, (usize, u64)> {
    events.flat_map(move |event| match event {
        Event::Bid(bid) => Some((key(&bid), bid.date_time)),
        _ => None,
    })
}
