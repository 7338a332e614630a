//! Who is selling in Oregon, Idaho or California in category 10? A join with no window.

use nexmark::event::Event;
use serde::{Deserialize, Serialize};
use tidelog::Result;
use tidelog::timely::timely::dataflow::operators::vec::Map;
use tidelog::timely::{Flow, Stateful, Stream};

#[derive(Serialize, Deserialize)]
struct Seller {
    name: String,
    city: String,
    state: String,
}

/// Gives the seller's name, city and state, and the auction.
pub fn local_sellers<'s>(flow: &Flow<'s>, events: Stream<'s, Event>) -> Result<Stream<'s, String>> {
    let people = events.clone().flat_map(|event| match event {
        Event::Person(p) if ["or", "id", "ca"].contains(&p.state.as_str()) => {
            Some((p.id, Seller { name: p.name, city: p.city, state: p.state }))
        }
        _ => None,
    });
    let auctions = events.flat_map(|event| match event {
        Event::Auction(auction) if auction.category == 10 => Some((auction.seller, auction.id)),
        _ => None,
    });
    people.keyed_binary(
        auctions,
        flow,
        "join",
        (|(person, _)| person, |(seller, _)| seller),
        |states| Ok((states.value::<Seller>("seller")?, states.list::<usize>("waiting")?)),
        |(sellers, waiting), people, auctions, cx| {
            for (id, seller) in people {
                let key = &mut cx.state.key(&id);
                cx.output
                    .extend(waiting.get(key)?.into_iter().map(|auction| row(&seller, auction)));
                waiting.clear(key)?;
                sellers.set(key, &seller)?;
            }
            for (id, auction) in auctions {
                let key = &mut cx.state.key(&id);
                match sellers.get(key)? {
                    Some(seller) => cx.output.push(row(&seller, auction)),
                    None => waiting.push(key, &auction)?,
                }
            }
            Ok(())
        },
    )
}

fn row(Seller { name, city, state }: &Seller, auction: usize) -> String {
    format!("{name}\t{city}\t{state}\t{auction}")
}
