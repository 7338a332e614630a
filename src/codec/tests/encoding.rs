//! Stored bytes. If one of these fails, existing checkpoints can no longer be read.

use std::collections::HashMap;

use super::*;
use crate::codec::{Key, Schema};

#[test]
fn values_have_pinned_bytes() {
    let pinned = b"\xac\x02\x02\xc3\xa9\x03\x00\x01\x01x\xcd\xcc\xcc\x3d\x01\x01t\x01\
                   \x04\x00\x01\x80\x01\x02\xff\x01\x03\x09";
    assert_eq!(bytes(&order()), pinned);
    assert_eq!(Order::decode(pinned).unwrap(), order());
}

#[test]
fn values_are_postcard() {
    let nested = Order { note: Some(Box::new(order())), ..order() };
    let time = chrono::DateTime::from_timestamp(1_000_000_000, 5).unwrap();
    let value = (nested, u128::MAX, i128::MIN, i64::MIN, -0.5f64, (), time, uuid::Uuid::max());
    let expected = postcard::to_vec(&value).unwrap();
    assert_eq!(bytes(&value), expected);
    assert_eq!(value, Codec::decode(&expected).unwrap());
}

#[test]
fn schemas_have_pinned_bytes() {
    types! {
        struct Pinned { a: Option<u64>, b: Vec<Pinned>, c: HashMap<String, Result<(), (Sku, u8)>> }
    }
    let pinned: [&[u8]; 10] = [
        b"\x0a",
        b"\x05\x03\x01\x01a\x01\x01\x01b\x02\x01\x01c\x03",
        b"\x01\x04",
        b"\x02\x00",
        b"\x03\x05\x06",
        b"\x00\x05\x00\x0f",
        b"\x06\x02\x01\x02Ok\x07\x01\x03Err\x08",
        b"\x00\x00",
        b"\x04\x02\x05\x09",
        b"\x08",
    ];
    let schema = Pinned::schema().unwrap();
    assert_eq!(postcard::to_vec(&schema).unwrap(), pinned.concat());
    assert_eq!(postcard::from_bytes(&pinned.concat()), Ok(schema));
    assert_eq!(bytes(&Schema::custom("v1")), b"\x01\x07\x02v1");

    type Unsigned = (bool, u8, u16, u32, u64, u128);
    type Others = (i8, i16, i32, i64, i128, f32, f64, char, String, Vec<u8>);
    let scalars: Vec<u8> = (1..=16).flat_map(|code| [0, code]).collect();
    assert!(bytes(&<(Unsigned, Others)>::schema().unwrap()).ends_with(&scalars));
}

#[test]
fn borrowed_keys_append_the_bytes_of_owned_ones() {
    for text in [String::new(), "é".repeat(100)] {
        let mut out = vec![7];
        text.as_str().encode_key(&mut out).unwrap();
        text.as_bytes().encode_key(&mut out).unwrap();
        assert_eq!(out, [vec![7], bytes(&text), bytes(&text.into_bytes())].concat());
    }
}

#[test]
fn keys_with_maps_are_refused() {
    let schema = <(u8, Option<HashMap<u8, u8>>)>::schema().unwrap();
    assert_says(schema.check_key().unwrap_err(), "contains a map");
    <(String, Vec<Event>)>::schema().unwrap().check_key().unwrap();
}
