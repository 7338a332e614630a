//! Which changes to a type are noticed.

use super::*;
use crate::codec::Schema;

fn difference<Stored: Codec, Opened: Codec>() -> Option<String> {
    Stored::schema().unwrap().difference(&Opened::schema().unwrap())
}

#[track_caller]
fn assert_differs<Stored: Codec, Opened: Codec>(expected: &str) {
    assert_eq!(difference::<Stored, Opened>().as_deref(), Some(expected));
}

types! {
    struct Point { x: u32, y: u32 }
    enum Light { Red, Green(u8) }
}

#[test]
fn rust_names_and_wrappers_do_not_count() {
    types! {
        struct Meters(u32);
        struct Position { x: Meters, y: Box<u32> }
    }
    assert_eq!(<(Point, Point)>::schema().unwrap(), <(Point, Position)>::schema().unwrap());
    assert_eq!(difference::<Vec<u8>, bytes::Bytes>(), None);
    assert_eq!(difference::<Chain, Option<Chain>>(), None);
    assert_eq!(difference::<Order, Order>(), None);
}

#[test]
fn changed_fields() {
    types! {
        struct Added { x: u32, y: u32, z: u32 }
        struct Inserted { x: u32, w: u32, y: u32 }
        struct Removed { y: u32 }
        struct Swapped { y: u32, x: u32 }
        struct Renamed { x: u32, height: u32 }
        struct Aliased { x: u32, #[serde(alias = "y")] height: u32 }
        struct Retyped { x: u32, y: i32 }
    }
    assert_differs::<Point, Added>("the field `z` was added");
    assert_differs::<Added, Point>("the field `z` was removed");
    assert_differs::<Point, Inserted>("the field `w` was added ahead of `y`");
    assert_differs::<Point, Removed>("the field `x` was removed");
    assert_differs::<Point, Swapped>("the field `y` was moved ahead of `x`");
    assert_differs::<Point, Renamed>("the field `y` was renamed to or replaced by `height`");
    assert_eq!(difference::<Point, Aliased>(), None);
    assert_differs::<(u8, Vec<Option<Point>>), (u8, Vec<Option<Retyped>>)>(
        "at `.1[]?.y`, u32 became i32",
    );
    assert_differs::<BTreeMap<Sku, u8>, BTreeMap<Sku, i8>>("at `[value]`, u8 became i8");
    assert_differs::<[u8; 4], [u8; 5]>("[u8; 4] became [u8; 5]");
}

#[test]
fn changed_variants() {
    types! {
        enum Appended { Red, Green(u8), Blue }
        enum Inserted { Red, Amber, Green(u8) }
        enum Retyped { Red, Green(u16), Blue }
    }
    assert_eq!(difference::<Light, Appended>(), None);
    assert_differs::<Appended, Light>("the variant `Blue` was removed");
    assert_differs::<Light, Inserted>("the variant `Amber` was added ahead of `Green`");
    assert_differs::<Light, Retyped>("at `.Green`, u8 became u16");
}

#[test]
fn custom_codecs_go_by_name() {
    let first = Schema::custom("v1");
    assert_eq!(first.difference(&Schema::custom("v1")), None);
    assert_says(first.difference(&Schema::custom("v2")).unwrap(), r#""v1" became custom "v2""#);
    assert_says(first.difference(&u8::schema().unwrap()).unwrap(), "became u8");
}
