//! State as JSON.

use std::ops::ControlFlow;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidelog::codec::Codec;
use tidelog::offline::{self, Filter};
use tidelog::{ErrorKind, Location, Result, deterministic};

use crate::bucket::Bucket;
use crate::failure;
use crate::fleet::{Fleet, NOW, job};
use crate::workload::Contents;

pub async fn lines(location: impl Into<Location>, filter: Filter) -> Result<Vec<Value>> {
    let (sender, lines) = std::sync::mpsc::channel();
    let visit = move |entry| {
        sender.send(json!(entry)).unwrap();
        ControlFlow::Continue(())
    };
    offline::dump(location, filter, visit).await?;
    Ok(lines.try_iter().collect())
}

/// The workload's state, read back from a dump alone.
pub fn contents(lines: &[Value]) -> Contents {
    fn get<T: DeserializeOwned>(line: &Value, field: &str) -> T {
        serde_json::from_value(line[field].clone()).unwrap()
    }
    let mut all = Contents::default();
    for line in lines {
        let (key, time) = (|| get::<String>(line, "key"), || get::<u64>(line, "time"));
        let (window, number) = (|| get::<u64>(line, "namespace"), || get::<u64>(line, "value"));
        let is_new = match line["state"].as_str().unwrap() {
            "totals" => all.totals.insert(key(), number()).is_none(),
            "tags" => all.tags.insert((key(), get(line, "map_key")), number()).is_none(),
            "largest" => all.largest.insert(key(), number()).is_none(),
            "sums" => all.sums.insert(key(), get(line, "value")).is_none(),
            "windows" => all.windows.insert((key(), window()), number()).is_none(),
            "deadlines" => all.deadlines.insert((time(), key(), window())),
            "reminders" => all.reminders.insert((time(), key())),
            "rounds" => all.rounds.insert(number()),
            "rules" => all.rules.insert(get(line, "map_key"), get(line, "value")).is_none(),
            "orders" => {
                all.orders.entry(key()).or_default().push(get(line, "value"));
                get::<u128>(line, "written_ms") == NOW.as_millis()
            }
            "offsets" => {
                all.offsets.push(number());
                all.offsets.sort();
                true
            }
            _ => false,
        };
        assert!(is_new, "{line}");
    }
    all
}

fn filter(state: Option<&str>, key: Option<&str>) -> Filter {
    Filter { operator: None, state: state.map(str::to_owned), key: key.map(str::to_owned) }
}

#[tokio::test(start_paused = true)]
async fn a_dump_has_all_state_and_its_filters_select_from_that() -> Result<()> {
    let _seeded = deterministic(1);
    let at = Bucket::new().at();
    let _running = Fleet::with_history(job(&at)).await?;
    let all = lines(&at, Filter::default()).await?;
    assert_eq!(contents(&all), Contents::after(6));

    for state in [None, Some("tags"), Some("deadlines"), Some("offsets")] {
        for key in [None, Some("user3"), Some("user20"), Some("nobody")] {
            let mut expected = all.clone();
            expected.retain(|line| state.is_none_or(|state| line["state"] == state));
            expected.retain(|line| key.is_none_or(|key| line["key"] == key));
            assert_eq!(lines(&at, filter(state, key)).await?, expected);
        }
    }
    assert_eq!(
        lines(&at, filter(Some("totals"), Some("user0"))).await?,
        [
            json!({"operator": "orders", "state": "totals", "kind": "value", "key": "user0", "value": 10})
        ]
    );
    let unknown = failure(lines(&at, filter(Some("total"), None)).await, ErrorKind::Invalid);
    assert!(unknown.contains("\"totals\""), "{unknown}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_key_is_found_as_people_type_it() -> Result<()> {
    /// `text` must find the first of `keys`, and only that.
    async fn check<K: Codec>(keys: [K; 2], text: &str) -> Result<()> {
        let at = Bucket::new().at();
        let mut backend = job(&at).open().await?.backend::<K>("keys").await?;
        let place = backend.value::<usize>("place")?;
        keys.iter().enumerate().try_for_each(|(n, key)| place.set(&mut backend.key(key), &n))?;
        backend.checkpoint(1).await?;
        let found = lines(&at, filter(None, Some(text))).await?;
        assert!(matches!(&found[..], [only] if only["value"] == 0), "{text}: {found:?}");
        Ok(())
    }
    let _seeded = deterministic(1);
    for text in ["alice", "42", "", "true", "two words", "[1]"] {
        check([text.to_owned(), "other".to_owned()], text).await?;
    }
    check(["alice".to_owned(), "bob".to_owned()], "\"alice\"").await?;
    check([300u64, 150], "300").await?;
    check([-7i32, 13], "-7").await?;
    check([7i64, -4], "7").await?;
    check([200u8, 1], "200").await?;
    check([u128::MAX, 1], &u128::MAX.to_string()).await?;
    check([vec![0xabu8, 1], vec![]], "ab01").await?;
    check([("a".to_owned(), 1u32), ("a".to_owned(), 2)], r#"["a", 1]"#).await?;
    let id = uuid::Uuid::from_u128(0xabcdef << 64);
    check([id, uuid::Uuid::nil()], &id.to_string()).await
}
