//! The codec, through its public API.

/// Declares serde types, whose fields a test may never read.
macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        $item
    )*};
}

mod bad_input;
mod encoding;
mod evolution;
#[cfg(feature = "json")]
mod json;
mod refusals;
mod tracing;

use std::collections::BTreeMap;

use super::Codec;

types! {
    struct Order {
        id: u64,
        user: String,
        delta: i32,
        note: Option<Box<Order>>,
        lines: Vec<(char, f32)>,
        tags: BTreeMap<String, bool>,
        events: Vec<Event>,
    }

    enum Event {
        Opened,
        Paid(u16),
        Moved(i8, i8),
        Closed { code: u8 },
    }

    struct Chain(Option<Box<Chain>>);

    /// Accepts none of the tracer's samples.
    #[derive(Eq, PartialOrd, Ord)]
    #[serde(try_from = "String")]
    struct Sku(String);
}

impl TryFrom<String> for Sku {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.starts_with("SKU-").then_some(Self(text)).ok_or("not a SKU")
    }
}

fn order() -> Order {
    Order {
        id: 300,
        user: "é".into(),
        delta: -2,
        note: None,
        lines: vec![('x', 0.1)],
        tags: BTreeMap::from([("t".into(), true)]),
        events: vec![
            Event::Opened,
            Event::Paid(128),
            Event::Moved(-1, 1),
            Event::Closed { code: 9 },
        ],
    }
}

fn bytes(value: &impl Codec) -> Vec<u8> {
    let mut out = Vec::new();
    value.encode(&mut out).unwrap();
    out
}

fn shown<T: Codec>() -> String {
    T::schema().unwrap().to_string()
}

#[track_caller]
fn assert_says(message: impl ToString, expected: &str) {
    let message = message.to_string();
    assert!(message.contains(expected), "{expected:?} is not in {message:?}");
}
