//! Types that could be written but not read back.

use super::*;
use crate::ErrorKind;

#[track_caller]
fn assert_refused<T: Codec>(expected: &str) {
    let error = T::schema().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert_says(error, expected);
}

#[test]
fn types_that_need_a_self_describing_format() {
    types! {
        #[serde(untagged)]
        enum Untagged { A(u8) }
        #[serde(tag = "t")]
        enum Internal { A { a: u8 } }
        #[serde(tag = "t", content = "c")]
        enum Adjacent { A(u8) }
        struct Flat { #[serde(flatten)] order: Order }
        enum Deep { A, B { sku: Sku, extra: Vec<serde_json::Value> } }
    }
    assert_refused::<Untagged>("it needs a self-describing format");
    assert_refused::<Internal>("it needs a self-describing format");
    assert_refused::<Adjacent>("needs a self-describing format");
    assert_refused::<Flat>("it needs a self-describing format");
    assert_refused::<Deep>("`.B.extra` needs a self-describing format");
}

#[test]
fn types_that_write_and_read_different_things() {
    types! {
        struct Unwritten { a: u8, #[serde(skip_serializing)] b: u8 }
        struct Unread { a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Both { #[serde(skip_serializing)] a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Sometimes { #[serde(skip_serializing_if = "Option::is_none")] a: Option<u8> }
        struct InTuple(u8, #[serde(skip_serializing_if = "Vec::is_empty")] Vec<u8>);
        enum Shifted { A, #[serde(skip)] _B, C }
        enum Mute { A, #[serde(skip_serializing)] B }
        enum Deep { A, B(Option<Vec<Unwritten>>) }
    }
    assert_refused::<Unwritten>("`b` is read but not written");
    assert_refused::<Deep>("`b` is read but not written");
    assert_refused::<Unread>("`b` is written but never read");
    assert_refused::<Both>("`b` is written but never read");
    assert_refused::<Sometimes>("`skip_serializing_if` omits the field `a`");
    assert_refused::<InTuple>("does not read what it writes");
    assert_refused::<Shifted>("put skipped variants last");
    assert_refused::<Mute>("Mute::B cannot be serialized");
}

#[test]
fn a_skip_that_no_sample_shows_fails_the_write() {
    fn is_unlucky(number: &u8) -> bool {
        *number == 13
    }
    types! { struct Rare { a: u8, #[serde(skip_serializing_if = "is_unlucky")] b: u8 } }
    Rare::schema().unwrap();
    let mut out = Vec::new();
    Rare { a: 1, b: 2 }.encode(&mut out).unwrap();
    assert_says(Some(Rare { a: 3, b: 13 }).encode(&mut out).unwrap_err(), "omits the field `b`");
    assert_eq!(out, [1, 2]);
}

#[test]
fn harmless_attributes_are_accepted() {
    types! {
        #[serde(rename_all(serialize = "UPPERCASE"), deny_unknown_fields)]
        struct Loud { #[serde(default)] a: u8, b: Last }
        enum Last { A, #[serde(other)] B }
    }
    assert_eq!(shown::<Loud>(), "{a: u8, b: enum {A, B}}");
}
