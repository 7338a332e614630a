//! What an interval uploads, stores and costs in the long run, from the rates of a short one.

use anyhow::ensure;

use super::sweep::Pace;

const SECONDS_A_MONTH: f64 = 30.0 * 24.0 * 3600.0;
const GB: f64 = (1u64 << 30) as f64;
/// The listings of the collection that follows a snapshot. They are priced as PUTs.
const LISTS_A_SNAPSHOT: f64 = 3.0;

#[derive(clap::Args)]
pub struct Prices {
    /// Dollars for 1,000 PUTs
    #[arg(long, value_name = "USD", default_value_t = 0.005, value_parser = price)]
    put_price: f64,
    /// Dollars for 1,000 GETs
    #[arg(long, value_name = "USD", default_value_t = 0.0004, value_parser = price)]
    get_price: f64,
    /// Dollars for a GB stored for a month
    #[arg(long, value_name = "USD", default_value_t = 0.023, value_parser = price)]
    storage_price: f64,
}

fn price(text: &str) -> anyhow::Result<f64> {
    let price = text.parse()?;
    ensure!((0.0..=1e6).contains(&price), "it must be from 0 to 1000000");
    Ok(price)
}

pub struct Cost {
    pub uploaded_bytes_per_s: f64,
    /// At its highest.
    pub stored_bytes: f64,
    pub monthly_usd: f64,
}

/// A snapshot uploads `delta` bytes, until the deltas outweigh the `state`, and then all of that.
/// Merges of long chains and rewrites after many removals are left out.
pub fn steady(
    seconds: f64,
    state: f64,
    delta: f64,
    pace: Pace,
    memory: u64,
    prices: &Prices,
) -> Cost {
    let deltas = (state / delta.max(1.0)).floor();
    let snapshot = (state + deltas * delta) / (deltas + 1.0);
    let pack = (memory / 32).min(16 << 20) as f64;
    let requests = (snapshot / pack).ceil() + 1.0 + LISTS_A_SNAPSHOT;
    let puts = pace.log_objects + pace.hedges + requests / seconds;
    let log = pace.log_bytes * (1.0 + pace.hedges / pace.log_objects.max(f64::MIN_POSITIVE));
    let growing = deltas * delta + pace.log_bytes * seconds;
    let for_requests = (puts * prices.put_price + pace.gets * prices.get_price) / 1000.0;
    Cost {
        uploaded_bytes_per_s: log + snapshot / seconds,
        // The old chain stays until a checkpoint names the rewritten state.
        stored_bytes: 2.0 * state + growing,
        monthly_usd: for_requests * SECONDS_A_MONTH
            + (state + growing / 2.0) / GB * prices.storage_price,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bill_counts_requests_and_the_mean_size() {
        let prices = Prices { put_price: 0.005, get_price: 0.0004, storage_price: 0.023 };
        let pace =
            Pace { events: 0.0, log_bytes: GB / 100.0, log_objects: 5.0, hedges: 0.0, gets: 0.5 };
        // Two deltas of 0.4 GB, then the whole GB: 0.6 GB or 39 packs a snapshot.
        let cost = steady(100.0, GB, 0.4 * GB, pace, 1 << 30, &prices);
        assert!((cost.uploaded_bytes_per_s / GB - 0.016).abs() < 1e-9);
        assert!((cost.stored_bytes / GB - 3.8).abs() < 1e-9);
        let by_hand = 2592.0 * (5.43 * 0.005 + 0.5 * 0.0004) + 1.9 * 0.023;
        assert!((cost.monthly_usd - by_hand).abs() < 1e-9);
    }
}
