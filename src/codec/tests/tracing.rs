//! What a schema shows of a type.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::*;

#[test]
fn every_kind_of_field_and_variant() {
    assert_eq!(
        shown::<Order>(),
        "{id: u64, user: string, delta: i32, note: option<^2>, lines: [(char, f32)], \
         tags: map<string, bool>, \
         events: [enum {Opened, Paid(u16), Moved((i8, i8)), Closed({code: u8})}]}"
    );
}

#[test]
fn one_generic_type_with_different_parameters() {
    types! { struct Wrapper<T> { inner: T } }
    assert_eq!(
        shown::<(Wrapper<u8>, Wrapper<Wrapper<i8>>, Result<Result<u8, ()>, bool>)>(),
        "({inner: u8}, {inner: {inner: i8}}, enum {Ok(enum {Ok(u8), Err}), Err(bool)})"
    );
}

#[test]
fn recursive_types() {
    types! {
        enum Expr { Add(Box<Expr>, Box<Expr>, u8), Block(Box<Statement>), Literal(i64) }
        enum Statement { Return(Expr, bool) }
        #[serde(transparent)]
        struct Forest(Vec<Forest>);
        struct Endless(Box<Endless>);
    }
    assert_eq!(
        shown::<(Expr, u16)>(),
        "(enum {Add((^2, ^2, u8)), Block(enum {Return((^3, bool))}), Literal(i64)}, u16)"
    );
    assert_eq!(shown::<Chain>(), "option<^1>");
    assert_eq!(shown::<Forest>(), "[^1]");
    assert_eq!(shown::<Endless>(), "?");
}

#[test]
fn standard_types() {
    assert_eq!(
        shown::<(Duration, SystemTime, NonZero<u32>, PathBuf, Range<i8>, BTreeSet<u16>, bool)>(),
        "({secs: u64, nanos: u32}, {secs_since_epoch: u64, nanos_since_epoch: u32}, u32, string, \
         {start: i8, end: i8}, [u16], bool)"
    );
    assert_eq!(shown::<IpAddr>(), "enum {V4([u8; 4]), V6([u8; 16])}");
    assert_eq!(shown::<SocketAddr>(), "enum {V4(([u8; 4], u16)), V6(([u8; 16], u16))}");
    assert_eq!(shown::<[[NonZero<u8>; 32]; 32]>(), "[[u8; 32]; 32]");
}

#[test]
fn a_type_that_rejects_every_sample_hides_no_field_variant_or_map_value() {
    types! {
        struct Stock { sku: Sku, count: u32, prices: BTreeMap<Sku, f64>, kind: Kind }
        enum Kind { Single(Sku), Pack { of: Sku, size: u8 } }
    }
    assert_eq!(
        shown::<Stock>(),
        "{sku: string, count: u32, prices: map<string, f64>, \
         kind: enum {Single(string), Pack({of: string, size: u8})}}"
    );
    assert_eq!(
        shown::<(Option<Sku>, HashMap<u8, Sku>, u8)>(),
        "(option<string>, map<u8, string>, u8)"
    );
    assert_eq!(shown::<(u8, Sku, u8)>(), "(u8, string, ?)");
}

#[test]
fn common_validating_types_hide_no_element_of_a_tuple() {
    types! {
        #[serde(try_from = "String")]
        struct Link(String);
        #[serde(try_from = "(u32, u32)")]
        struct Span(u32, u32);
        #[serde(try_from = "Vec<Link>")]
        struct Links(Vec<Link>);
        #[serde(from = "String")]
        struct Unwraps(String);
    }
    impl TryFrom<String> for Link {
        type Error = url::ParseError;
        fn try_from(text: String) -> Result<Self, Self::Error> {
            Ok(Self(url::Url::parse(&text)?.into()))
        }
    }
    impl TryFrom<(u32, u32)> for Span {
        type Error = &'static str;
        fn try_from((start, end): (u32, u32)) -> Result<Self, Self::Error> {
            (start < end).then_some(Self(start, end)).ok_or("empty")
        }
    }
    impl TryFrom<Vec<Link>> for Links {
        type Error = &'static str;
        fn try_from(links: Vec<Link>) -> Result<Self, Self::Error> {
            (!links.is_empty()).then_some(Self(links)).ok_or("empty")
        }
    }
    impl From<String> for Unwraps {
        fn from(text: String) -> Self {
            Self(text.parse::<u8>().unwrap().to_string())
        }
    }
    type Times = (chrono::DateTime<chrono::Utc>, chrono::NaiveDate, chrono::NaiveTime);
    assert_eq!(
        shown::<(uuid::Uuid, Times, Span, Links, Unwraps, i16)>(),
        "(bytes, (string, string, string), (u32, u32), [string], string, i16)"
    );
}

#[test]
fn aliases_and_skipped_fields_shift_nothing() {
    types! {
        struct Aliased {
            #[serde(alias = "z", alias = "a")]
            m: u8,
            #[serde(skip)]
            cache: u64,
            n: Choice,
        }
        enum Choice { #[serde(alias = "Old")] New(i8), Other(bool) }
    }
    assert_eq!(shown::<Aliased>(), "{a|m|z: u8, n: enum {New|Old(i8), Other(bool)}}");
}

#[test]
fn a_type_that_unfolds_exponentially_stays_small() {
    types! { struct Two<T> { left: T, right: T } }
    type Four<T> = Two<Two<Two<Two<T>>>>;
    let schema = <Four<Four<Four<()>>>>::schema().unwrap();
    assert!(bytes(&schema).len() < 256);
    assert!(schema.to_string().len() < 4096);
}
